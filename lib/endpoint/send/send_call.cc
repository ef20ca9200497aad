#include "endpoint/send/send_call.h"

#include <fmt/core.h>

#include <algorithm>
#include <exception>
#include <utility>

#include "base/interrupt.h"
#include "base/text.h"
#include "protocol/limits.h"

namespace tensorferry::internal {
namespace {

using protocol::Session;

constexpr std::size_t kMaxReceivers = 1024;
constexpr std::size_t kMaxQueuedSends = 65536;

// A peer on another node may have restarted unseen. So among several receivers it fails only once a
// dial has had this long, or if a dial is still going on from its last failure.
constexpr Duration kTimeToRedial = std::chrono::milliseconds(250);
constexpr Duration kDialLasts = std::chrono::seconds(4);

// How often a non-blocking send that has to wait looks after those behind it.
constexpr Duration kQueueCheckInterval = std::chrono::milliseconds(50);

// Up to this much is checksummed under the lock.
constexpr std::uint64_t kQuickChecksumBytes = 64 * kKiB;

bool HasCredit(const Session& session, std::uint64_t cost) {
  return session.outbox().credit().Admits(cost, session.profile().inbox_max);
}

template <typename Step>
std::optional<Error> Attempt(const Step& step) TF_NO_THREAD_SAFETY_ANALYSIS {
  try {
    step();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const std::exception& error) {
    return Exhausted(error.what());
  }
}

}  // namespace

SendCall::SendCall(SendContext& context, std::span<const Target> to, TensorList tensors,
                   const SendOptions& options, OnFailure on_failure)
    : context_(context),
      deadline_(base::After(started_, options.timeout.value_or(context.state.config.send_timeout))),
      ttl_(context.state.Ttl(options.ttl)),
      on_failure_(on_failure),
      header_(Describe(tensors, options.request_id, options.key, options.meta)),
      cost_(header_->Cost()),
      packer_(context.stager.NewPacker(tensors, *header_)),
      buffers_(tensors) {
  if (to.empty() || to.size() > kMaxReceivers) {
    throw InvalidArgument(
        fmt::format("a send needs 1 to {} receivers, and this has {}", kMaxReceivers, to.size()));
  }
  receivers_.reserve(to.size());
  for (const Target& target : to)
    receivers_.push_back({Destination(target, context.state.self.group)});
}

void SendCall::RequireWanted() const {
  context_.state.RequirePhase(blocking_ ? Phase::kOpen : Phase::kFlushing);
  if (const auto cancelled = context_.requests.Cancellation(header_->request_id))
    cancelled->Raise();
}

// One of several receivers that is known to be lost fails alone, and does not hold up the rest.
Session* SendCall::Reach(Receiver& receiver) {
  PeerFinder& finder = context_.finder;
  const Destination& to = receiver.destination;
  if (receivers_.size() == 1) return finder.Reach(to);
  receiver.failure.reset();
  try {
    if (Session* session = finder.Reach(to)) return session;
    const base::Time now = context_.sessions.now();
    const bool redialling = to.is_remote_address() && now < redial_ends_ &&
                            context_.order.LastFailure(to) < now - kDialLasts;
    if (!redialling && finder.IsDown(to)) receiver.failure = PeerLost(finder.Unreached(to).what());
  } catch (const PeerLost& error) {
    receiver.failure = error;
  }
  return nullptr;
}

bool SendCall::CanAdmit() {
  RequireWanted();
  bool ready = true;
  for (Receiver& receiver : receivers_) {
    Session* session = Reach(receiver);
    receiver.peer = session != nullptr ? session->id() : 0;
    if (receiver.failure) continue;
    ready = ready && session != nullptr && context_.order.IsNext(position_, receiver.destination);
    if (session != nullptr && !HasCredit(*session, cost_)) {
      session->RequestAck();
      lacked_credit_ = true;
      ready = false;
    }
  }
  return ready;
}

void SendCall::ExplainRefusal() {
  std::optional<ErrorCode> code;
  std::string why;
  const auto add = [&](const Error& error) {
    if (why.size() < 4 * kKiB) why += fmt::format("{}{}", code ? "; " : "", error.what());
    code = code.value_or(error.code());
  };
  for (const Receiver& receiver : receivers_) {
    const Session* session = context_.finder.Usable(
        receiver.peer != 0 ? receiver.peer : context_.finder.Known(receiver.destination));
    if (session == nullptr || (receiver.peer == 0 && !in_queue_)) {
      if (!receiver.failure) add(context_.finder.Unreached(receiver.destination));
    } else if (!HasCredit(*session, cost_)) {
      const auto waiting = session->outbox().credit().waiting();
      add(Timeout(fmt::format(
          "{} has {} unread messages of ours, of {}, and takes at most {} and {} (inbox.max)",
          base::Quote(session->peer().name), waiting.messages, base::FormatBytes(waiting.bytes),
          protocol::kMaxWaitingMessages, base::FormatBytes(session->profile().inbox_max))));
    }
  }
  if (!code) why = "earlier non-blocking sends to the same receiver have not finished";
  Error(code.value_or(ErrorCode::kTimeout),
        fmt::format("cannot send {} within {}: {}", header_->Describe(),
                    base::FormatDuration(deadline_ - started_), why))
      .Raise();
}

// Credit comes before staging, so that a stalled peer holds no more memory than its inbox allows.
void SendCall::Admit(EventLoop::Lock& lock) {
  if (blocking_) position_ = context_.order.NextPosition();
  redial_ends_ = std::min(deadline_, lock.now() + kTimeToRedial);
  bool admitted = false;
  while (true) {
    base::Time until = lock.now() < redial_ends_ ? redial_ends_ : deadline_;
    if (!blocking_) until = std::min(until, lock.now() + kQueueCheckInterval);
    admitted = lock.WaitUntil(until, [&]() TF_LOCKED { return CanAdmit(); });
    if (admitted || lock.interrupted() || lock.now() >= deadline_) break;
    FailOverdueBehind(lock);
  }
  if (lacked_credit_) context_.counters.waited_for_credit += lock.now() - started_;
  if (!admitted) ExplainRefusal();
  ChooseStaging();
  for (Receiver& receiver : receivers_) {
    if (receiver.failure) continue;
    Session& session = *context_.sessions.Find(receiver.peer);
    session.outbox().credit().Take(cost_);
    receiver.epoch = session.epoch();
    receiver.has_credit = true;
  }
}

// Finds what suits every receiver's route, before anything is copied.
void SendCall::ChooseStaging() {
  const std::uint64_t size = header_->layout.end();
  bool any = false;
  for (auto receiver = receivers_.begin(); receiver != receivers_.end(); ++receiver) {
    if (receiver->failure) continue;
    any = true;
    const auto same = [&](const Receiver& other) { return other.peer == receiver->peer; };
    if (std::any_of(receivers_.begin(), receiver, same)) {
      throw InvalidArgument(
          fmt::format("{} is among the receivers twice", receiver->destination.Quoted()));
    }
    const channel::Route& route = *context_.channels.RouteTo(receiver->peer);
    const auto waiting = context_.sessions.Find(receiver->peer)->outbox().credit().waiting();
    needs_slot_ = needs_slot_ || !route.TakesScratch(size, waiting.messages);
    checksum_ = checksum_ || route.checksum;
    if (payload_.slot != nullptr && !route.Choose({size, payload_.kind})) payload_ = {};
  }
  if (!any) receivers_.front().failure->Raise();
  if (!needs_slot_) return;

  for (const Receiver& receiver : receivers_) {
    if (receiver.failure) continue;
    const channel::Route& route = *context_.channels.RouteTo(receiver.peer);
    const memory::Tiers tiers = TiersFor(route, size);
    tiers_ = {tiers_.arena && tiers.arena, tiers_.spill && tiers.spill, tiers_.heap && tiers.heap};
    if (tiers_.arena || tiers_.spill || tiers_.heap) continue;
    throw ConfigError(fmt::format(
        "no path to {} is allowed by the `paths` and `channels` settings of all concerned{}{}",
        receiver.destination.Quoted(), route.detail.empty() ? "" : ": ", route.detail));
  }
}

void SendCall::RequireWorthStaging() {
  EventLoop::Lock lock(context_.loop);
  RequireWanted();
  FailOverdueBehind(lock);
  for (const Receiver& receiver : receivers_) {
    if (context_.finder.Usable(receiver.peer) != nullptr) return;
  }
  throw PeerLost(fmt::format("{} was lost while {} waited to be staged",
                             receivers_.front().destination.Quoted(), header_->Describe()));
}

void SendCall::StagePayload(TensorList tensors) {
  const auto on_wait = [this] { RequireWorthStaging(); };
  if (payload_.slot == nullptr && needs_slot_) {
    payload_ = context_.stager.Stage(tensors, packer_, *header_,
                                     {.tiers = tiers_, .deadline = deadline_, .on_wait = on_wait});
  } else if (payload_.slot == nullptr) {
    payload_ = protocol::Region::OnHeap(header_->layout.end());
    packer_.Pack(tensors, payload_, {deadline_, on_wait});
  }
  if (checksum_) header_->checksum = Checksum(*header_, payload_.data);
}

void SendCall::SendDescriptors() {
  RequireWanted();
  std::size_t reachable = 0;
  for (Receiver& receiver : receivers_) {
    const Session* session = context_.finder.Usable(receiver.peer);
    if (session != nullptr && session->epoch() == receiver.epoch) {
      ++reachable;
    } else if (!receiver.failure) {
      receiver.failure = PeerLost(fmt::format("{} was lost before {} could be sent",
                                              receiver.destination.Quoted(), header_->Describe()));
    }
  }
  if (reachable == 0) receivers_.front().failure->Raise();

  buffers_.Keep();
  Deliveries& deliveries = context_.deliveries;
  if (!delivery_) delivery_ = deliveries.Begin(receivers_.size());
  delivery_->staged = blocking_;
  for (std::size_t i = 0; i < receivers_.size(); ++i) {
    Receiver& receiver = receivers_[i];
    if (receiver.failure) {
      Fail(i, *receiver.failure);
      continue;
    }
    DeliveryState::Receiver& outcome = delivery_->receivers[i];
    const bool is_last = i + 1 == receivers_.size();
    protocol::OutboundMessage message =
        context_.offerer.Prepare(receiver.peer, {header_, is_last ? std::move(payload_) : payload_},
                                 reachable == 1, started_,
                                 [&deliveries, &outcome](const std::optional<Error>& failure)
                                     TF_LOCKED { deliveries.Decide(outcome, failure); });
    message.ttl = ttl_;
    receiver.has_credit = false;
    receiver.has_outcome = true;
    Session& session = *context_.sessions.Find(receiver.peer);
    outcome.entry = context_.requests.Send(session, std::move(message));
    if (!delivery_->callbacks.empty()) session.RequestAck();
  }
  payload_ = {};
  Refund();
}

// The caller has been told that the send was accepted, so the receiver is owed a gap in its place.
void SendCall::Fail(std::size_t index, const Error& error) {
  Receiver& receiver = receivers_[index];
  if (std::exchange(receiver.has_outcome, true)) return;
  const Destination& to = receiver.destination;
  const bool gone_for_good = to.instance() != 0 && error.code() == ErrorCode::kPeerLost &&
                             context_.sessions.Find(to.instance()) == nullptr;
  // Close has sent the gaps of the sends that it cut short.
  if (!gone_for_good && on_failure_ == OnFailure::kLeaveGap &&
      context_.state.phase < Phase::kStopping) {
    context_.order.OweGap(position_, to, *header_, error);
  }
  context_.counters.Count(error.code());
  context_.deliveries.Decide(delivery_->receivers[index], error);
}

void SendCall::Refund() {
  for (Receiver& receiver : receivers_) {
    if (!std::exchange(receiver.has_credit, false)) continue;
    if (Session* session = context_.sessions.Find(receiver.peer, receiver.epoch))
      session->outbox().credit().Refund(cost_);
  }
}

std::shared_ptr<DeliveryState> SendCall::Run(TensorList tensors) {
  payload_ = context_.stager.FindInPlace(tensors, header_->layout);
  try {
    {
      EventLoop::Lock lock(context_.loop);
      Admit(lock);
      // With next to nothing to copy, letting go of the lock would cost more than it saves.
      const bool copies_little =
          payload_.slot != nullptr || (!needs_slot_ && !packer_.uses_device());
      if (blocking_ && copies_little && (!checksum_ || cost_ <= kQuickChecksumBytes)) {
        StagePayload(tensors);
        SendDescriptors();
        return delivery_;
      }
    }
    StagePayload(tensors);
    if (!blocking_) return delivery_;
    base::Interrupt::CheckLast();
    const EventLoop::Lock lock(context_.loop);
    SendDescriptors();
    return delivery_;
  } catch (...) {
    EventLoop::Lock lock(context_.loop);
    Refund();
    lock.Changed();
    throw;
  }
}

std::shared_ptr<DeliveryState> SendCall::Enqueue(std::shared_ptr<SendCall> self,
                                                 TensorList tensors) {
  SendContext& context = self->context_;
  self->held_.assign(tensors.begin(), tensors.end());
  self->queue_key_ = "send " + self->receivers_.front().destination.Key();
  EventLoop::Lock lock(context.loop);
  SendOrder& order = context.order;
  if (!lock.WaitUntil(self->deadline_, [&]() TF_LOCKED {
        self->RequireWanted();
        return order.held() < kMaxQueuedSends &&
               order.held_descriptor_bytes() < context.state.descriptor_limit();
      })) {
    throw Timeout(fmt::format(
        "cannot send {}: {} non-blocking sends are waiting, with {} of meta and tables, and the "
        "limits are {} and {} (heap.max)",
        self->header_->Describe(), order.held(), base::FormatBytes(order.held_descriptor_bytes()),
        kMaxQueuedSends, base::FormatBytes(context.state.descriptor_limit())));
  }
  self->blocking_ = false;
  self->position_ = order.NextPosition();
  for (const Receiver& receiver : self->receivers_) {
    order.Hold(self->position_, receiver.destination,
               self->on_failure_ == OnFailure::kLeaveGap ? self->header_ : nullptr);
  }
  const auto delivery = self->delivery_ = context.deliveries.Begin(self->receivers_.size());
  SendCall& call = *self;
  call.in_queue_ = context.queues[call.queue_key_].by_deadline.emplace(call.deadline_, self);
  context.task_queues.Post(
      call.queue_key_, [&context, queued = std::weak_ptr(self)] { RunQueued(context, queued); });
  self = nullptr;  // The queue's is then the last reference, so the caller never destroys it.
  return delivery;
}

std::shared_ptr<SendCall> SendCall::LeaveQueue() {
  const auto queue = context_.queues.find(queue_key_);
  auto self = std::move(queue->second.by_deadline.extract(*in_queue_).mapped());
  in_queue_.reset();
  if (queue->second.by_deadline.empty()) context_.queues.erase(queue);
  return self;
}

void SendCall::RunQueued(SendContext& context, const std::weak_ptr<SendCall>& queued) {
  std::shared_ptr<SendCall> self = queued.lock();
  if (!self) return;
  {
    const EventLoop::Lock lock(context.loop);
    if (!self->in_queue_) return;
    self->LeaveQueue();
  }
  auto failure = Attempt([&] { self->Run(self->held_); });
  // An owner's destructor is the user's code. It may close this endpoint, which waits for this
  // send.
  std::vector<std::shared_ptr<const void>> owners;
  for (TensorRef& tensor : self->held_) {
    if (tensor.owner) owners.push_back(std::move(tensor.owner));
  }
  self->held_.clear();
  if (!owners.empty()) context.task_queues.Post("owners", [owners = std::move(owners)] {});

  EventLoop::Lock lock(context.loop);
  if (!failure) failure = Attempt([&]() TF_LOCKED { self->SendDescriptors(); });
  self->FinishQueued(failure);
  lock.Changed();
}

// The sends behind this one cannot run until it has finished, but their timeouts and cancels hold.
void SendCall::FailOverdueBehind(EventLoop::Lock& lock) {
  const auto found = blocking_ ? context_.queues.end() : context_.queues.find(queue_key_);
  if (found == context_.queues.end()) return;
  SendQueue& queue = found->second;
  const std::uint64_t cancels = context_.requests.cancels();
  const bool any_cancel = std::exchange(queue.seen_cancels, cancels) != cancels;
  std::vector<std::pair<SendCall*, Error>> overdue;
  for (const auto& [deadline, call] : queue.by_deadline) {
    const bool is_late = deadline <= lock.now();
    if (!is_late && !any_cancel) break;
    const auto failure = Attempt([&]() TF_LOCKED {
      call->RequireWanted();
      if (is_late) call->ExplainRefusal();
    });
    if (failure) overdue.emplace_back(call.get(), *failure);
  }
  for (const auto& [call, failure] : overdue) {
    std::shared_ptr<SendCall> owned = call->LeaveQueue();
    call->FinishQueued(failure);
    context_.task_queues.Post("owners", [owned = std::move(owned)] {});
    lock.Changed();
  }
}

void SendCall::FinishQueued(const std::optional<Error>& failure) {
  if (failure) {
    Refund();
    payload_ = {};
    buffers_.Undo();
    for (std::size_t i = 0; i < receivers_.size(); ++i)
      Fail(i, receivers_[i].failure.value_or(*failure));
  }
  delivery_->staged = true;
  for (const Receiver& receiver : receivers_)
    context_.order.Release(position_, receiver.destination);
}

}  // namespace tensorferry::internal
