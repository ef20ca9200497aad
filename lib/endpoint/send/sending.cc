#include "endpoint/send/sending.h"

#include <fmt/core.h>

#include <algorithm>
#include <exception>
#include <utility>
#include <vector>

#include "base/interrupt.h"
#include "base/text.h"
#include "endpoint/peers/destination.h"
#include "endpoint/send/source.h"
#include "endpoint/tensors/packing.h"
#include "protocol/limits.h"

namespace tensorferry::internal {
namespace {

using protocol::Session;
using Section = EventLoop::Section;

constexpr std::size_t kMaxReceivers = 1024;
constexpr std::size_t kMaxDeferredSends = 65536;

// A peer on another node may have restarted unseen. So among several receivers it fails only once a
// dial has had this long, or if a dial is still going on from its last failure.
constexpr Duration kTimeToRedial = std::chrono::milliseconds(250);
constexpr Duration kDialLasts = std::chrono::seconds(4);

// One message, from the call to its posts: wait for the receivers and their credit, stage, post.
class Sending {
 public:
  Sending(Engine& engine, std::span<const Target> to, TensorList tensors,
          const SendOptions& options);

  // Does it all on this thread.
  std::shared_ptr<DeliveryState> Run(TensorList tensors);
  // Leaves it to a strand.
  static std::shared_ptr<DeliveryState> Defer(std::shared_ptr<Sending> self, TensorList tensors);

 private:
  struct Receiver {
    Destination destination;
    protocol::PeerId peer = 0;
    std::uint64_t epoch = 0;
    bool has_credit = false;
    bool has_outcome = false;  // Or will get it from its post.
    std::optional<Error> failure;
  };

  void RequireWanted();
  Session* Reach(Receiver& receiver);
  bool CanAdmit();
  [[noreturn]] void ExplainRefusal();
  void Admit(Section& section);
  void Plan();
  void RequireWorthStaging();
  void StagePayload(TensorList tensors);
  void Post();
  void Fail(std::size_t index, const Error& error);
  void Refund();
  void RunDeferred(std::vector<TensorRef> tensors);

  Engine& engine_;
  const base::Time started_ = base::Clock::now();
  const base::Time deadline_;
  const Duration ttl_;
  const std::shared_ptr<protocol::MessageHeader> contents_;
  const std::uint64_t cost_;
  std::vector<Receiver> receivers_;
  Packer packer_;
  BufferClaim buffers_;

  std::uint64_t turn_ = 0;
  base::Time redial_ends_;
  bool deferred_ = false;
  bool lacked_credit_ = false;
  std::shared_ptr<DeliveryState> delivery_;

  memory::Tiers tiers_;
  bool embeds_ = true;
  bool checksum_ = false;
  std::shared_ptr<memory::Slot> slot_;
  protocol::Payload payload_;
};

Sending::Sending(Engine& engine, std::span<const Target> to, TensorList tensors,
                 const SendOptions& options)
    : engine_(engine),
      deadline_(base::After(started_, options.timeout.value_or(engine.config().send_timeout))),
      ttl_(CheckedTtl(options.ttl.value_or(engine.config().ttl))),
      contents_(Describe(tensors, options.request_id, options.key, options.meta)),
      cost_(contents_->Cost()),
      packer_(tensors, *contents_, engine.copier()),
      buffers_(tensors) {
  if (to.empty() || to.size() > kMaxReceivers) {
    throw InvalidArgument(
        fmt::format("a send needs 1 to {} receivers, and this has {}", kMaxReceivers, to.size()));
  }
  receivers_.reserve(to.size());
  for (const Target& target : to) receivers_.push_back({Destination(target, engine.self().group)});
}

void Sending::RequireWanted() {
  engine_.RequirePhase(deferred_ ? Engine::Phase::kFlushing : Engine::Phase::kOpen);
  if (const auto cancelled = engine_.node().Cancellation(contents_->request_id)) cancelled->Raise();
}

// One of several receivers that is known to be lost fails alone, and does not hold up the rest.
Session* Sending::Reach(Receiver& receiver) {
  if (receivers_.size() == 1) return receiver.destination.Reach(engine_);
  receiver.failure.reset();
  try {
    const Destination& to = receiver.destination;
    if (Session* session = to.Reach(engine_)) return session;
    const base::Time now = engine_.node().now();
    const bool redialling = to.IsRemoteAddress() && now < redial_ends_ &&
                            engine_.send_order().LastFailure(to) < now - kDialLasts;
    if (!redialling && to.IsDown(engine_))
      receiver.failure = PeerLost(to.Unreached(engine_).what());
  } catch (const PeerLost& error) {
    receiver.failure = error;
  }
  return nullptr;
}

bool Sending::CanAdmit() {
  RequireWanted();
  bool ready = true;
  for (Receiver& receiver : receivers_) {
    Session* session = Reach(receiver);
    receiver.peer = session != nullptr ? session->id() : 0;
    if (receiver.failure) continue;
    ready =
        ready && session != nullptr && engine_.send_order().HasCome(turn_, receiver.destination);
    if (session != nullptr && !session->credit().Admits(cost_, session->profile().inbox_max)) {
      session->RequestAck();
      lacked_credit_ = true;
      ready = false;
    }
  }
  return ready;
}

void Sending::ExplainRefusal() {
  std::optional<ErrorCode> code;
  std::string why;
  const auto add = [&](const Error& error) {
    if (why.size() < 4 * kKiB) why += fmt::format("{}{}", code ? "; " : "", error.what());
    code = code.value_or(error.code());
  };
  for (const Receiver& receiver : receivers_) {
    const Session* session = engine_.node().Find(receiver.peer);
    if (session == nullptr) {
      if (!receiver.failure) add(receiver.destination.Unreached(engine_));
    } else if (!session->credit().Admits(cost_, session->profile().inbox_max)) {
      const auto waiting = session->credit().waiting();
      add(Timeout(fmt::format(
          "{} has {} unread messages of ours, of {}, and takes at most {} and {} (inbox.max)",
          base::Quote(session->peer().name), waiting.messages, base::FormatBytes(waiting.bytes),
          protocol::kMaxWaitingMessages, base::FormatBytes(session->profile().inbox_max))));
    }
  }
  if (!code) why = "earlier non-blocking sends to the same receiver have not finished";
  Error(code.value_or(ErrorCode::kTimeout),
        fmt::format("cannot send {} within {}: {}", contents_->Describe(),
                    base::FormatDuration(deadline_ - started_), why))
      .Raise();
}

// Credit comes before staging, so that a stalled peer holds no more memory than its inbox allows.
void Sending::Admit(Section& section) {
  RequireWanted();
  if (!deferred_) turn_ = engine_.send_order().NextTurn();
  const auto can_admit = [&] { return CanAdmit(); };
  redial_ends_ = std::min(deadline_, section.now() + kTimeToRedial);
  const bool admitted = section.WaitUntil(redial_ends_, can_admit) ||
                        (!section.interrupted() && section.WaitUntil(deadline_, can_admit));
  if (lacked_credit_) engine_.counters().waited_for_credit += section.now() - started_;
  if (!admitted) ExplainRefusal();
  Plan();
  for (Receiver& receiver : receivers_) {
    if (receiver.failure) continue;
    Session& session = *engine_.node().Find(receiver.peer);
    session.credit().Take(cost_);
    receiver.epoch = session.epoch();
    receiver.has_credit = true;
  }
}

// Finds what suits every receiver.
void Sending::Plan() {
  for (auto receiver = receivers_.begin(); receiver != receivers_.end(); ++receiver) {
    if (receiver->failure) continue;
    const auto same = [&](const Receiver& other) { return other.peer == receiver->peer; };
    if (std::any_of(receivers_.begin(), receiver, same)) {
      throw InvalidArgument(
          fmt::format("{} is among the receivers twice", receiver->destination.Quoted()));
    }
    const Route& route = engine_.directory().Find(receiver->peer)->route;
    const memory::Tiers tiers = route.Tiers();
    tiers_ = {tiers_.arena && tiers.arena, tiers_.spill && tiers.spill, tiers_.heap && tiers.heap};
    const auto waiting = engine_.node().Find(receiver->peer)->credit().waiting();
    embeds_ = embeds_ && route.Embeds(contents_->layout.end(), waiting.messages);
    checksum_ = checksum_ || route.checksum;
    if (slot_ && !route.PathFrom(slot_->tier)) slot_ = nullptr;
    if (!embeds_ && !tiers_.arena && !tiers_.spill && !tiers_.heap) {
      throw ConfigError(fmt::format(
          "no path to {} is allowed by the `paths` settings of all concerned{}{}",
          receiver->destination.Quoted(), route.detail.empty() ? "" : ": ", route.detail));
    }
  }
  if (std::all_of(receivers_.begin(), receivers_.end(),
                  [](const Receiver& one) { return one.failure; })) {
    receivers_.front().failure->Raise();
  }
}

void Sending::RequireWorthStaging() {
  const Section section(engine_.reactor());
  RequireWanted();
  const auto alive = [&](const Receiver& receiver) {
    return engine_.Usable(receiver.peer) != nullptr;
  };
  if (std::none_of(receivers_.begin(), receivers_.end(), alive)) {
    throw PeerLost(fmt::format("{} was lost while {} waited to be staged",
                               receivers_.front().destination.Quoted(), contents_->Describe()));
  }
}

void Sending::StagePayload(TensorList tensors) {
  const std::uint64_t size = contents_->layout.end();
  const auto on_wait = [this] { RequireWorthStaging(); };
  if (!slot_ && embeds_) {
    payload_ = protocol::Payload::OnHeap(size);
    packer_.Pack(tensors, payload_, {deadline_, on_wait});
  } else {
    if (!slot_) {
      slot_ = Stage(engine_, tensors, packer_, *contents_,
                    {.tiers = tiers_, .deadline = deadline_, .on_wait = on_wait});
    }
    payload_ = PayloadOf(slot_).Part(0, size);
  }
  if (checksum_) contents_->checksum = Checksum(*contents_, payload_.data);
}

void Sending::Post() {
  RequireWanted();
  std::size_t reachable = 0;
  for (Receiver& receiver : receivers_) {
    const Session* session = engine_.Usable(receiver.peer);
    if (session != nullptr && session->epoch() == receiver.epoch) {
      ++reachable;
    } else if (!receiver.failure) {
      receiver.failure =
          PeerLost(fmt::format("{} was lost before {} could be sent", receiver.destination.Quoted(),
                               contents_->Describe()));
    }
  }
  if (reachable == 0) receivers_.front().failure->Raise();

  buffers_.Keep();
  Deliveries& deliveries = engine_.deliveries();
  if (!delivery_) delivery_ = deliveries.Begin(receivers_.size());
  delivery_->staged = !deferred_;
  for (std::size_t i = 0; i < receivers_.size(); ++i) {
    Receiver& receiver = receivers_[i];
    if (receiver.failure) {
      Fail(i, *receiver.failure);
      continue;
    }
    DeliveryState::Receiver& outcome = delivery_->receivers[i];
    protocol::Post post = engine_.Address(
        receiver.peer, {contents_, payload_}, slot_.get(), reachable == 1, started_,
        [&deliveries, &outcome](const auto& failure) { deliveries.Decide(outcome, failure); });
    post.ttl = ttl_;
    receiver.has_credit = false;
    receiver.has_outcome = true;
    Session& session = *engine_.node().Find(receiver.peer);
    outcome.post = engine_.node().Send(session, std::move(post));
    if (!delivery_->callbacks.empty()) session.RequestAck();
  }
  slot_ = nullptr;
  payload_ = {};
  Refund();
}

// The caller has been told that the send was accepted, so the receiver is owed a gap in its place.
void Sending::Fail(std::size_t index, const Error& error) {
  Receiver& receiver = receivers_[index];
  if (std::exchange(receiver.has_outcome, true)) return;
  const Destination& to = receiver.destination;
  const bool gone_for_good = to.instance() != 0 && error.code() == ErrorCode::kPeerLost &&
                             engine_.node().Find(to.instance()) == nullptr;
  // Close has sent the gaps of the sends that it cut short.
  if (!gone_for_good && engine_.phase() < Engine::Phase::kStopping)
    engine_.send_order().OweGap(turn_, to, *contents_, error);
  engine_.counters().Count(error);
  engine_.deliveries().Decide(delivery_->receivers[index], error);
}

void Sending::Refund() {
  for (Receiver& receiver : receivers_) {
    if (!std::exchange(receiver.has_credit, false)) continue;
    if (Session* session = engine_.node().Find(receiver.peer, receiver.epoch))
      session->credit().Refund(cost_);
  }
}

std::shared_ptr<DeliveryState> Sending::Run(TensorList tensors) {
  slot_ = SlotInPlace(engine_, tensors, contents_->layout);
  try {
    {
      Section section(engine_.reactor());
      Admit(section);
      // With next to nothing to copy, letting go of the lock would cost more than it saves.
      const bool copies_little = slot_ || (embeds_ && !packer_.uses_device());
      if (!deferred_ && copies_little && (!checksum_ || cost_ <= 4 * protocol::kMaxEmbeddedBytes)) {
        StagePayload(tensors);
        Post();
        return delivery_;
      }
    }
    StagePayload(tensors);
    if (deferred_) return delivery_;
    base::Interrupt::CheckLast();
    const Section section(engine_.reactor());
    Post();
    return delivery_;
  } catch (...) {
    Section section(engine_.reactor());
    Refund();
    section.Changed();
    throw;
  }
}

std::shared_ptr<DeliveryState> Sending::Defer(std::shared_ptr<Sending> self, TensorList tensors) {
  Engine& engine = self->engine_;
  std::vector<TensorRef> held(tensors.begin(), tensors.end());
  Section section(engine.reactor());
  SendOrder& order = engine.send_order();
  if (!section.WaitUntil(self->deadline_, [&] {
        self->RequireWanted();
        return order.held() < kMaxDeferredSends &&
               order.held_descriptor_bytes() < engine.descriptor_limit();
      })) {
    throw Timeout(fmt::format(
        "cannot send {}: {} non-blocking sends are waiting, with {} of meta and tables, and the "
        "limits are {} and {} (heap.max)",
        self->contents_->Describe(), order.held(), base::FormatBytes(order.held_descriptor_bytes()),
        kMaxDeferredSends, base::FormatBytes(engine.descriptor_limit())));
  }
  self->deferred_ = true;
  self->turn_ = order.NextTurn();
  for (const Receiver& receiver : self->receivers_)
    order.Hold(self->turn_, receiver.destination, self->contents_);
  self->delivery_ = engine.deliveries().Begin(self->receivers_.size());
  engine.task_queues().Post(
      "send " + self->receivers_.front().destination.Key(),
      [self, held = std::move(held)]() mutable { self->RunDeferred(std::move(held)); });
  return self->delivery_;
}

void Sending::RunDeferred(std::vector<TensorRef> tensors) {
  const auto attempt = [](const auto& step) -> std::optional<Error> {
    try {
      step();
      return std::nullopt;
    } catch (const Error& error) {
      return error;
    } catch (const std::exception& error) {
      return Exhausted(error.what());
    }
  };
  auto failure = attempt([&] { Run(tensors); });
  // An owner's destructor is the user's code. It may close this endpoint, which waits for this
  // send.
  std::vector<std::shared_ptr<const void>> owners;
  for (TensorRef& tensor : tensors) {
    if (tensor.owner) owners.push_back(std::move(tensor.owner));
  }
  tensors.clear();
  if (!owners.empty()) engine_.task_queues().Post("owners", [owners = std::move(owners)] {});

  Section section(engine_.reactor());
  if (!failure) failure = attempt([&] { Post(); });
  if (failure) {
    Refund();
    slot_ = nullptr;
    payload_ = {};
    buffers_.Undo();
    for (std::size_t i = 0; i < receivers_.size(); ++i)
      Fail(i, receivers_[i].failure.value_or(*failure));
  }
  delivery_->staged = true;
  for (const Receiver& receiver : receivers_)
    engine_.send_order().Release(turn_, receiver.destination);
  section.Changed();
}

}  // namespace

std::shared_ptr<DeliveryState> Send(Engine& engine, std::span<const Target> to, TensorList tensors,
                                    const SendOptions& options) {
  engine.RequirePhase();
  if (options.blocking) return Sending(engine, to, tensors, options).Run(tensors);
  return Sending::Defer(std::make_shared<Sending>(engine, to, tensors, options), tensors);
}

}  // namespace tensorferry::internal
