#include "endpoint/send/send_call.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/interrupt.h"
#include "base/text.h"
#include "protocol/limits.h"
#include "protocol/overtaking.h"

namespace tensorferry::internal {
namespace {

using protocol::Session;

constexpr std::size_t kMaxReceivers = 1024;

// A peer on another node may have restarted unseen. So among several receivers it fails only once a
// dial has had this long, or if a dial is still going on from its last failure.
constexpr Duration kTimeToRedial = std::chrono::milliseconds(250);
constexpr Duration kDialLasts = std::chrono::seconds(4);

// A smaller payload is staged before a receiver could ask for any of it.
constexpr std::uint64_t kLeastProvisionalBytes = 4 * kMiB;

// Up to this much is checksummed under the lock.
constexpr std::uint64_t kQuickChecksumBytes = 64 * kKiB;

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
  context_.state.RequirePhase(queue_ == nullptr ? Phase::kOpen : Phase::kFlushing);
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
    const bool redialling = to.is_remote_address() && now < *redial_ends_ &&
                            context_.order.LastFailure(to) < now - kDialLasts;
    if (!redialling && finder.IsDown(to)) receiver.failure = PeerLost(finder.Unreached(to).what());
  } catch (const PeerLost& error) {
    receiver.failure = error;
  }
  return nullptr;
}

// Credit and room are taken in the order of the calls, or later sends could keep an earlier one out
// for good. Only what fits in a reserve passes.
SendCall::Readiness SendCall::Check(base::Time& room_wanted_since) {
  const SendOrder& order = context_.order;
  bool waits = false;
  bool is_behind = false;
  for (Receiver& receiver : receivers_) {
    Session* session = Reach(receiver);
    receiver.peer = session != nullptr ? session->id() : 0;
    if (receiver.failure) continue;
    waits = waits || session == nullptr;
    if (session == nullptr) continue;
    const HeldSends::Ahead ahead =
        order.AheadOf(position_, receiver.destination, header_->request_id);
    room_wanted_since = std::min(room_wanted_since, ahead.lacks_room_since);
    const protocol::Credit& credit = session->outbox().credit();
    is_behind = is_behind || ahead.of_request ||
                ((ahead.lacks_credit || ahead.needs_slot) && !credit.FitsReserve(cost_)) ||
                order.IsBehindGap(position_, receiver.destination);
    if (credit.Admits(cost_)) continue;
    session->RequestAck();
    lacked_credit_ = waits = true;
  }
  if (waits) return Readiness::kWaits;
  return is_behind ? Readiness::kBehind : Readiness::kAdmitted;
}

// Credit comes before staging, so that a stalled peer holds no more memory than its inbox allows.
SendCall::Readiness SendCall::TryAdmit() {
  RequireWanted();
  if (!redial_ends_) {
    redial_ends_ = std::min(deadline_, context_.sessions.now() + kTimeToRedial);
    if (queue_ != nullptr) payload_ = context_.stager.FindInPlace(held_, header_->layout);
  }
  base::Time room_wanted_since = base::kNever;
  if (const Readiness readiness = Check(room_wanted_since); readiness != Readiness::kAdmitted)
    return readiness;
  ChooseStaging();
  if (needs_slot_ && WouldTakeRoomOutOfTurn()) return Readiness::kBehind;
  const bool needs_room = needs_slot_ && !is_in_place_;
  if (needs_room && room_wanted_since != base::kNever && context_.stager.gives_room_in_order() &&
      !TryPassOnHeap(room_wanted_since)) {
    return Readiness::kBehind;
  }
  CountWaitForCredit();
  if (packer_.gpu()) ChooseGpu();
  for (Receiver& receiver : receivers_) {
    if (queue_ != nullptr) context_.order.OnCredit(position_, receiver.destination);
    if (receiver.failure) continue;
    Session& session = *context_.sessions.Find(receiver.peer);
    session.outbox().credit().Take(cost_);
    receiver.epoch = session.epoch();
    receiver.has_credit = true;
  }
  return Readiness::kAdmitted;
}

// A receiver can keep its arena for an earlier message only if it has heard of that one first.
bool SendCall::WouldTakeRoomOutOfTurn() const {
  for (const Receiver& receiver : receivers_) {
    if (receiver.failure ||
        !context_.order.AheadOf(position_, receiver.destination, header_->request_id).needs_slot ||
        !context_.sessions.Find(receiver.peer)->profile().gives_room_in_order) {
      continue;
    }
    const auto best = context_.channels.RouteTo(receiver.peer)->Best();
    if (best && !best->channel->traits().lends) return true;
  }
  return false;
}

bool SendCall::TryPassOnHeap(base::Time room_wanted_since) {
  const base::Time now = context_.sessions.now();
  if (!tiers_.heap || now < room_wanted_since + protocol::kWaitBeforePassing ||
      now < next_try_on_heap_) {
    return false;
  }
  next_try_on_heap_ = now + protocol::kWaitBeforePassing;
  payload_ = context_.stager.TryReserveOnHeap(header_->layout.end());
  if (payload_.slot == nullptr) return false;
  ++context_.counters.fallbacks["overtaking"];
  return true;
}

void SendCall::CountWaitForCredit() {
  if (std::exchange(lacked_credit_, false))
    context_.counters.waited_for_credit += context_.sessions.now() - started_;
}

void SendCall::ExplainRefusal() {
  CountWaitForCredit();
  std::optional<ErrorCode> code;
  std::string why;
  const auto add = [&](const Error& error) {
    if (why.size() < 4 * kKiB) why += fmt::format("{}{}", code ? "; " : "", error.what());
    code = code.value_or(error.code());
  };
  for (const Receiver& receiver : receivers_) {
    const Session* session = context_.finder.Usable(
        receiver.peer != 0 ? receiver.peer : context_.finder.Known(receiver.destination));
    if (session == nullptr || (receiver.peer == 0 && redial_ends_)) {
      if (!receiver.failure) add(context_.finder.Unreached(receiver.destination));
    } else if (!session->outbox().credit().Admits(cost_)) {
      const auto waiting = session->outbox().credit().waiting();
      add(Timeout(fmt::format(
          "{} has {} unread messages of ours, of {}, and takes at most {} and {} (inbox.max)",
          base::Quote(session->peer().name), waiting.messages, base::FormatBytes(waiting.bytes()),
          protocol::kMaxWaitingMessages, base::FormatBytes(session->profile().inbox_max))));
    }
  }
  if (!code) why = "earlier non-blocking sends to the same receiver have not finished";
  Error(code.value_or(ErrorCode::kTimeout),
        fmt::format("cannot send {} within {}: {}", header_->Describe(),
                    base::FormatDuration(deadline_ - started_), why))
      .Raise();
}

// Finds what suits every receiver's route, before anything is copied.
void SendCall::ChooseStaging() {
  const std::uint64_t size = header_->layout.end();
  bool any = false;
  needs_slot_ = false;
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
    may_travel_early_ = may_travel_early_ || !route.same_node;
    if (payload_.slot != nullptr && !route.Choose(channel::PayloadType::Of(payload_)))
      payload_ = {};
  }
  is_in_place_ = payload_.slot != nullptr;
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

void SendCall::ChooseGpu() {
  gpu_ = packer_.gpu();
  for (const Receiver& receiver : receivers_) {
    if (gpu_ && !receiver.failure && !context_.channels.TakesFromGpu(receiver.peer, *gpu_))
      gpu_.reset();
  }
}

void SendCall::RequireWorthStaging() {
  EventLoop::Lock lock(context_.loop);
  RequireWanted();
  if (queue_ != nullptr) queue_->FailOverdue(context_, lock);
  for (const Receiver& receiver : receivers_) {
    if (context_.finder.Usable(receiver.peer) != nullptr) return;
  }
  throw PeerLost(fmt::format("{} was lost while {} waited to be staged",
                             receivers_.front().destination.Quoted(), header_->Describe()));
}

void SendCall::Reserve() {
  if (!needs_slot_) {
    payload_ = protocol::Region::OnHeap(header_->layout.end());
    return;
  }
  if (payload_.slot == nullptr && gpu_)
    payload_ = context_.stager.TryReserveOnGpu(*gpu_, header_->layout.end());
  if (payload_.slot == nullptr) {
    payload_ = context_.stager.Reserve(
        *header_,
        {.tiers = tiers_, .deadline = deadline_, .on_wait = [this] { RequireWorthStaging(); }});
  }
  if (queue_ == nullptr || !context_.stager.gives_room_in_order()) return;
  EventLoop::Lock lock(context_.loop);
  for (const Receiver& receiver : receivers_)
    context_.order.OnRoom(position_, receiver.destination);
  lock.Changed();
}

void SendCall::OfferProvisionally() {
  const EventLoop::Lock lock(context_.loop);
  RequireWanted();
  for (Receiver& receiver : receivers_) {
    Session* session = receiver.has_credit ? context_.finder.Usable(receiver.peer) : nullptr;
    if (session != nullptr && session->epoch() == receiver.epoch)
      receiver.provisional = context_.offerer.OfferProvisionally(*session, *header_, payload_);
  }
}

void SendCall::OnStaged(std::uint64_t size) {
  for (const Receiver& receiver : receivers_) {
    if (receiver.provisional.offer) receiver.provisional.offer->OnStaged(size);
  }
}

void SendCall::Stage(TensorList tensors) {
  if (!is_in_place_) {
    Reserve();
    Packer::Progress progress;
    if (payload_.size >= kLeastProvisionalBytes && may_travel_early_)
      progress = {[this] { OfferProvisionally(); }, [this](std::uint64_t size) { OnStaged(size); }};
    packer_.Pack(tensors, payload_, {deadline_, [this] { RequireWorthStaging(); }}, progress);
  }
  if (checksum_) header_->checksum = Checksum(*header_, payload_);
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
  delivery_->staged = queue_ == nullptr;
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
                                 reachable == 1, std::exchange(receiver.provisional, {}), started_,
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
  Undo();
  context_.loop.waiters().Wake(delivery_->topic());  // A waiter can now ask for acknowledgements.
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

void SendCall::Undo() {
  for (Receiver& receiver : receivers_) {
    const ProvisionalOffer provisional = std::exchange(receiver.provisional, {});
    if (!std::exchange(receiver.has_credit, false)) continue;
    Session* session = context_.sessions.Find(receiver.peer, receiver.epoch);
    if (session == nullptr) continue;
    session->outbox().credit().Refund(cost_);
    session->outbox().Retract(provisional.seq);
  }
}

std::shared_ptr<DeliveryState> SendCall::Run(TensorList tensors) {
  payload_ = context_.stager.FindInPlace(tensors, header_->layout);
  try {
    {
      EventLoop::Lock lock(context_.loop);
      position_ = context_.order.NextPosition();
      const auto admit = [&]() TF_LOCKED { return TryAdmit() == Readiness::kAdmitted; };
      // Some of its reasons to wait end with time alone.
      while (!lock.WaitUntil(std::min(deadline_, lock.now() + SendQueue::kCheckInterval), admit)) {
        if (lock.interrupted() || lock.now() >= deadline_) ExplainRefusal();
      }
      // With next to nothing to copy, letting go of the lock would cost more than it saves.
      const bool copies_little = is_in_place_ || (!needs_slot_ && !packer_.uses_device());
      if (copies_little && (!checksum_ || cost_ <= kQuickChecksumBytes)) {
        Stage(tensors);
        SendDescriptors();
        return delivery_;
      }
    }
    Stage(tensors);
    base::Interrupt::CheckLast();
    const EventLoop::Lock lock(context_.loop);
    SendDescriptors();
    return delivery_;
  } catch (...) {
    EventLoop::Lock lock(context_.loop);
    Undo();
    lock.Changed();
    throw;
  }
}

std::uint64_t SendCall::Accept(SendQueue& queue) {
  queue_ = &queue;
  position_ = context_.order.NextPosition();
  for (const Receiver& receiver : receivers_) {
    context_.order.Hold(position_, receiver.destination,
                        {header_, on_failure_ == OnFailure::kLeaveGap});
  }
  delivery_ = context_.deliveries.Begin(receivers_.size());
  return position_;
}

// An owner's destructor is the user's code. It may close this endpoint, which waits for this send.
void SendCall::ReleaseTensors() {
  std::vector<std::shared_ptr<const void>> owners;
  for (TensorRef& tensor : held_) {
    if (tensor.owner) owners.push_back(std::move(tensor.owner));
  }
  held_.clear();
  if (!owners.empty()) context_.task_queues.Post("owners", [owners = std::move(owners)] {});
}

void SendCall::Finish(const std::optional<Error>& failure) {
  if (failure) {
    Undo();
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
