#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "pipeline/service.h"
#include "pipeline/status.h"

// An edge carries one request's messages from one hop (the gateway or a worker) to the next. Its
// messages are numbered, so that a loss shows, and credit limits how many are unread.
namespace tensorferry::pipeline {

// A sender waits once the messages that its receiver has not read cost this much. A message costs
// its bytes plus kMessageCost.
inline constexpr std::uint64_t kEdgeCreditBytes = 4 * kMiB;
inline constexpr std::uint64_t kMessageCost = 4 * kKiB;

// For one thread at a time.
class EdgeSender {
 public:
  struct Setup {
    std::string request;
    pb::Route route;
    std::uint32_t position = 0;  // The receiver's index in the route.
    pb::Party gateway;
    base::Time deadline;
    // Runs on another thread, or at once, if what was sent does not arrive.
    std::function<void(const Failure&)> on_loss;
  };

  EdgeSender(Service& service, Setup setup) : service_(service), setup_(std::move(setup)) {}

  const Setup& setup() const { return setup_; }
  // The replica that took the first message, and so gets the rest. Unset until then.
  const std::optional<pb::Party>& receiver() const { return receiver_; }

  // These throw the endpoint's errors. Send returns the message's cost.
  std::uint64_t Send(TensorList tensors, const std::string& meta);
  void End();

 private:
  void SendData(pb::Data data, TensorList tensors);
  void SendTo(const pb::Party& party, pb::Envelope& envelope, TensorList tensors, Duration timeout);

  Service& service_;
  Setup setup_;
  std::optional<pb::Party> receiver_;
  std::uint64_t serial_ = 0;
};

class EdgeReceiver {
 public:
  // Returns the message with the meta that its handler gave it, or nothing if this is the edge's
  // end. Throws Failure if an earlier message is missing.
  std::optional<Message> Accept(const pb::Data& data, const Message& message);

  // Counts a message as read. Returns credit for the sender once half of kEdgeCreditBytes is due.
  std::optional<pb::Envelope> Take(const std::string& request, const Message& message);

  const Peer& sender() const { return sender_; }

 private:
  Peer sender_;
  std::uint64_t serial_ = 0;
  std::uint64_t taken_ = 0;
};

}  // namespace tensorferry::pipeline
