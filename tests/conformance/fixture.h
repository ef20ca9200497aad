#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "support/errors.h"
#include "support/pattern.h"
#include "support/sandbox.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry::testing {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

// Long enough for anything that is going to happen.
inline constexpr Duration kPatient = 60s;

// Where the caller keeps its tensors. This one is host memory.
class Placement {
 public:
  virtual ~Placement() = default;

  // Called before a case makes any endpoint.
  virtual void Prepare() const {}
  // `view`, over a copy of the `storage` in which it lies. The copy is overwritten once dropped.
  virtual TensorRef Put(TensorRef view, std::span<const std::byte> storage) const;
  // Copies to a target in this place, and from there to `out`.
  virtual void Read(const Tensor& tensor, std::span<std::byte> out) const;
};

inline const Placement kHostPlacement;

// One way for a sender to reach a receiver. A new channel joins the suite by adding a row to Ways.
struct Way {
  const char* name;
  const char* channel;  // The only one allowed, unless `configure` adds what it needs.
  Path path;
  bool same_node;
  void (*configure)(Config& config) = [](Config&) {};
  const Placement* placement = nullptr;
};

inline void PrintTo(const Way& way, std::ostream* out) { *out << way.name; }

std::vector<Way> Ways(const Placement* placement);
inline std::string NameOfWay(const ::testing::TestParamInfo<Way>& info) { return info.param.name; }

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
  // Whether the receiver gets a copy of its own.
  bool copies() const { return path() == Path::kInline || path() == Path::kRdma; }
  // For what the device arena does not take: Buffers, and messages with a checksum.
  Path host_path() const { return path() == Path::kGpu ? Path::kShm : path(); }

  static TensorRef Placed(TensorRef view, std::span<const std::byte> storage);
  // PatternTensor and HasPattern, through the Way's placement.
  static TensorRef Source(std::uint64_t size, std::uint64_t seed, std::string name = "x");
  static ::testing::AssertionResult Holds(const Tensor& tensor, std::uint64_t size,
                                          std::uint64_t seed);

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
