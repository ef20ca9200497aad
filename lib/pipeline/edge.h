#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "base/mutex.h"
#include "endpoint/tensors/held_tensors.h"
#include "pipeline/flow/edge_ends.h"
#include "pipeline/service.h"
#include "pipeline/status.h"

// An edge carries one request's messages from one hop (the gateway or a worker) to the next. Its
// messages are numbered, so that a loss shows, and credit limits how many are unread.
namespace tensorferry::pipeline {

// A sender waits once the messages that its receiver has not read cost this much, besides the last.
// A message costs its bytes plus kMessageCost. The edge to the client has less, since a gateway may
// hold that much for each of thousands of clients.
inline constexpr std::uint64_t kStageWindow = 4 * kMiB;
inline constexpr std::uint64_t kClientWindow = 256 * kKiB;
inline constexpr std::uint64_t kMessageCost = kKiB;

pb::Step StepOf(std::size_t position, std::uint32_t attempt);

// Thread-safe, but for one Send or End at a time.
class EdgeSender {
 public:
  struct Setup {
    std::string request;
    pb::Route route;
    std::uint32_t position = 0;  // The receiver's index in the route.
    base::Time deadline;
    // Runs on another thread, or at once, if what was sent does not arrive. It must not call the
    // edge.
    std::function<void(const pb::Step& receiver, const Failure&)> on_loss;
  };

  EdgeSender(Service& service, Setup setup);

  const Setup& setup() const { return setup_; }
  bool leads_to_client() const {
    return std::cmp_equal(setup_.position, setup_.route.stages_size());
  }
  // Whether the receiver has yet to start, so that the messages may have to go to another.
  bool keeps() const;
  bool is_blocked() const;

  // Returns once the tensors may be overwritten. Throws the endpoint's errors, and what `on_wait`
  // throws while it waits for room.
  void Send(TensorList tensors, const std::string& meta, std::function<void()> on_wait);
  // The rest never wait.
  void Send(internal::HeldTensors tensors, const std::string& meta);
  void End();
  void Direct(const pb::Direct& direct);
  void Grant(std::uint64_t bytes);
  // Lets go of what it keeps, for a request that has ended.
  void Drop();

 private:
  struct Item {
    internal::HeldTensors tensors;
    std::string meta;
    bool end = false;
  };

  Duration Timeout() const;
  std::string Envelope(std::uint64_t serial, const std::string& meta, bool end) const
      TF_REQUIRES(mutex_);
  void Add(Item item, std::uint64_t cost);
  void Flush() TF_REQUIRES(mutex_);
  void Watch(const Delivery& delivery) const TF_REQUIRES(mutex_);

  Service& service_;
  const Setup setup_;

  mutable base::Mutex mutex_;
  flow::Outlet<Item> outlet_ TF_GUARDED_BY(mutex_);
  Target receiver_ TF_GUARDED_BY(mutex_);
  bool may_start_ TF_GUARDED_BY(mutex_) = false;
};

// For one thread at a time.
class EdgeReceiver {
 public:
  explicit EdgeReceiver(std::uint64_t window) : inlet_(window) {}

  // Returns the message with the meta that its handler gave it, or nothing if this is the edge's
  // end. Throws Failure if an earlier message is missing.
  std::optional<Message> Accept(const pb::Data& data, const Message& message);
  // Counts a message as read. Returns the credit that is due to the sender, which is often 0.
  std::uint64_t Read(const Message& message);

  const Peer& sender() const { return sender_; }

 private:
  flow::Inlet inlet_;
  Peer sender_;
};

pb::Envelope CreditFor(const std::string& request, std::uint64_t bytes);

}  // namespace tensorferry::pipeline
