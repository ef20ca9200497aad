#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "support/errors.h"
#include "support/pattern.h"
#include "support/sandbox.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry::testing {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

// Long enough for anything that is going to happen.
inline constexpr Duration kPatient = 60s;

// One way for a sender to reach a receiver. A new path joins the suite by adding a row to
// fixture.cc.
struct Way {
  const char* name;
  Path path;
  bool same_node;
  void (*configure)(Config& config);
};

// A sender and a receiver, joined in each Way in turn. Each starts when first used, so a test can
// change its settings before that.
class Conformance : public ::testing::TestWithParam<Way> {
 protected:
  Conformance();
  ~Conformance() override;

  Endpoint& sender();
  Endpoint& receiver();
  // Another endpoint beside the receiver.
  Endpoint NewReceiver(const std::string& name) const { return Endpoint(name, receiver_config); }
  Path path() const { return GetParam().path; }

  // Sends the pattern as the tensor "x".
  Delivery Send(std::uint64_t size, std::uint64_t seed, const SendOptions& options = {});
  Message Recv(RecvOptions options = {});
  ::testing::AssertionResult Receives(std::uint64_t size, std::uint64_t seed,
                                      const RecvOptions& options = {});

  // Whether a metric comes to have this value.
  static ::testing::AssertionResult Reaches(Endpoint& endpoint, const std::string& metric,
                                            double value);
  ::testing::AssertionResult AllSlotsReturn();

  Sandbox node;
  Sandbox other_node;
  Config sender_config;
  Config receiver_config;

 private:
  std::optional<Endpoint> receiver_;
  std::optional<Endpoint> sender_;
};

}  // namespace tensorferry::testing
