#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "pipeline/service.h"
#include "pipeline/status.h"

// The two ends of one request's way from a hop to the next.
namespace tensorferry::pipeline {

// A sender waits once so much has not been taken. A message costs its bytes and kMessageCost.
inline constexpr std::uint64_t kWindow = 4 * kMiB;
inline constexpr std::uint64_t kMessageCost = 4 * kKiB;

// For one thread at a time.
class Outlet {
 public:
  struct Setup {
    std::string request;
    pb::Route route;
    std::uint32_t position = 0;  // The receiver's.
    pb::Party gateway;
    base::Time deadline;
    // Runs on another thread, or at once, if what was sent does not arrive.
    std::function<void(const Failure&)> on_loss;
  };

  Outlet(Service& service, Setup setup) : service_(service), setup_(std::move(setup)) {}

  const Setup& setup() const { return setup_; }
  // Set by the first send.
  const std::optional<pb::Party>& receiver() const { return receiver_; }

  // These throw the transport's errors. Send returns the message's cost.
  std::uint64_t Send(TensorList tensors, const std::string& meta);
  void End();

 private:
  void Post(pb::Data data, TensorList tensors);
  void PostTo(const pb::Party& party, pb::Envelope& envelope, TensorList tensors,
              Duration patience);

  Service& service_;
  Setup setup_;
  std::optional<pb::Party> receiver_;
  std::uint64_t serial_ = 0;
};

class Inlet {
 public:
  // Gives the message with the handler's meta, or nothing for the end. Throws Failure at a gap.
  std::optional<Message> Accept(const pb::Data& data, const Message& message);

  // Counts a message as taken. Returns the credit to send, if that is worth it now.
  std::optional<pb::Envelope> Take(const std::string& request, const Message& message);

  const Peer& sender() const { return sender_; }

 private:
  Peer sender_;
  std::uint64_t serial_ = 0;
  std::uint64_t taken_ = 0;
};

}  // namespace tensorferry::pipeline
