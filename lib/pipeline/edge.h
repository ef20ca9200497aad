#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/mutex.h"
#include "endpoint/tensors/held_tensors.h"
#include "pipeline/flow/edge_ends.h"
#include "pipeline/service.h"
#include "pipeline/status.h"

// An edge carries one request's messages from one hop (the gateway or a worker) to another. Its
// messages are numbered, so that a loss shows, and credit limits how many are unread.
namespace tensorferry::pipeline {

// A sender waits once the messages that its receiver has not read cost this much, besides the last.
// A message costs its bytes plus kMessageCost. An edge to the client has less, since a gateway may
// hold that much for each of thousands of clients.
inline constexpr std::uint64_t kStageWindow = 4 * kMiB;
inline constexpr std::uint64_t kClientWindow = 256 * kKiB;
inline constexpr std::uint64_t kMessageCost = kKiB;

pb::Step StepOf(std::size_t position, std::uint32_t attempt, std::size_t edge = 0);
std::uint64_t CostOf(const Message& message);
// The name of the stage at that position, or the client's.
std::string NameAt(const pb::Route& route, std::uint32_t position);

// What the edges that leave one hop share.
struct EdgeSetup {
  std::string request;
  pb::Route route;
  base::Time deadline;
  // Runs on another thread, or at once, if what was sent does not arrive. It must not call an edge.
  std::function<void(const pb::Step& receiver, const Failure&)> on_loss;
};

// Thread-safe, but for one Send or End at a time.
class EdgeSender {
 public:
  // `edge` is its index in the route. `setup` must outlive it.
  EdgeSender(Service& service, const EdgeSetup& setup, std::uint32_t edge);

  std::uint32_t index() const { return edge_; }
  std::uint32_t target() const { return setup_.route.edges(static_cast<int>(edge_)).to(); }
  bool leads_to_client() const { return std::cmp_equal(target(), setup_.route.stages_size()); }
  // Whether the receiver has yet to start, so that the messages may have to go to another.
  bool keeps() const;
  bool is_blocked() const;
  std::int64_t unread() const;
  Duration Timeout() const;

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

  std::string Envelope(std::uint64_t serial, const std::string& meta, bool end) const
      TF_REQUIRES(mutex_);
  void Add(Item item, std::uint64_t cost);
  void Flush() TF_REQUIRES(mutex_);
  void Watch(const Delivery& delivery) const TF_REQUIRES(mutex_);

  Service& service_;
  const EdgeSetup& setup_;
  const std::uint32_t edge_;

  mutable base::Mutex mutex_;
  flow::Outlet<Item> outlet_ TF_GUARDED_BY(mutex_);
  Target receiver_ TF_GUARDED_BY(mutex_);
  // One report is enough for each receiver.
  std::shared_ptr<std::atomic<bool>> has_reported_ TF_GUARDED_BY(mutex_) =
      std::make_shared<std::atomic<bool>>();
  bool may_start_ TF_GUARDED_BY(mutex_) = false;
};

// For one thread at a time.
class EdgeReceiver {
 public:
  // `source` is the name of the stage that it comes from.
  EdgeReceiver(std::string source, std::uint64_t window)
      : source_(std::move(source)), inlet_(window) {}

  // Returns the message with the meta that its handler gave it, or nothing if this is the edge's
  // end. Throws Failure if an earlier message is missing.
  std::optional<Message> Accept(const pb::Data& data, const Message& message);
  // Counts a message as read. Returns the credit that is due to the sender, which is often 0.
  std::uint64_t Read(const Message& message) { return inlet_.Read(CostOf(message)); }

  const std::string& source() const { return source_; }
  // Its instance is 0 until something has come.
  const Peer& sender() const { return sender_; }

 private:
  const std::string source_;
  flow::Inlet inlet_;
  Peer sender_;
};

pb::Envelope CreditFor(const std::string& request, std::uint32_t edge, std::uint64_t bytes);

}  // namespace tensorferry::pipeline
