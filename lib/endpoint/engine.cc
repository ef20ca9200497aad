#include "endpoint/engine.h"

#include <fmt/core.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "device/registration.h"
#include "transport/address.h"

namespace tensorferry::internal {
namespace {

// How long Close waits for peers to answer its goodbye, which carries the last acknowledgements.
constexpr Duration kGoodbye = std::chrono::milliseconds(500);

constexpr Duration kAttentionSpan = std::chrono::milliseconds(1);

constexpr Duration kThreadRetry = std::chrono::milliseconds(50);

Config Applied(Config config) {
  config.Validate();
  if (config.log_level) SetLogLevel(*config.log_level);
  if (config.log_format) SetLogFormat(*config.log_format);
  return config;
}

protocol::Profile ProfileOf(const Peer& self, const Config& config) {
  protocol::Profile profile{.peer = self,
                            .inbox_max = config.inbox_max,
                            .checksum = config.checksum,
                            .peer_timeout = config.peer_timeout,
                            .ring = config.lane == Lane::kRing};
  for (const Path path : config.paths) profile.paths = profile.paths.With(path);
  return profile;
}

}  // namespace

Engine::Engine(std::string name, const Config& config)
    : config_(Applied(config)),
      presence_(std::in_place, std::move(name), config_),
      node_(ProfileOf(presence_->self(), config_), config_.ttl, *this, base::Clock::now()),
      staging_(config_, self().name, run_dir(), transport::InstanceStem(self().instance),
               [this](std::uint64_t segment) { Retire(segment); }),
      duplex_staging_(config_, staging_, [this] {
        const EventLoop::Section section(reactor_);
        ++counters_.fallbacks["two_way"];
      }) {
  const auto on_malformed = [this](protocol::PeerId from, std::string_view why) {
    const PeerTable::Entry* entry = directory_.Find(from);
    Refuse(entry != nullptr ? base::Quote(entry->peer.name) : "a stranger", why);
  };
  handoffs_.emplace(*presence_, reactor_.poller(), node_, staging_, on_malformed);
  switchboard_.emplace(*presence_, reactor_.poller(), node_, on_malformed);
  window_.emplace(*this);
  if (config_.cuda_device) device::StartRegistration(*config_.cuda_device);
  if (config_.arena_max) staging_.Warm();
  reactor_.Start(*this, config_.lane == Lane::kRing ? config_.spin : Duration::zero());
}

Engine::~Engine() { Close(base::Clock::now()); }

void Engine::RequirePhase(Phase latest) const {
  if (phase_ > latest)
    throw Closed(fmt::format("the endpoint {} is closed", base::Quote(self().name)));
}

base::Time Engine::Deadline(std::optional<Duration> timeout) const {
  return base::After(base::Clock::now(), timeout.value_or(config_.send_timeout));
}

EventLoop::Step Engine::Advance() {
  const base::Time now = node_.now();
  const bool attended = now < attended_until_;
  const bool ring_has_more = handoffs_->ReadRings(!attended);
  if (now >= node_.next_tick()) node_.Tick();
  const bool switchboard_asks = switchboard_->TakeTickRequest();
  if (handoffs_->TakeTickRequest() || switchboard_asks || now >= links_due_) {
    links_due_ = handoffs_->Tick();
    links_due_ = std::min(links_due_, switchboard_->Tick());
  }
  if (phase_ < Phase::kStopping) send_order_.SendGaps();
  const bool more = node_.Drain();
  const base::Time strands_due = task_queues_.StartMissing() ? base::kNever : now + kThreadRetry;

  const bool readable = !node_.inbox().empty() || phase_ != Phase::kOpen;
  if (inbox_event_ && std::exchange(inbox_event_set_, readable) != readable) {
    eventfd_t ignored = 0;
    readable ? ::eventfd_write(inbox_event_.get(), 1)
             : ::eventfd_read(inbox_event_.get(), &ignored);
  }
  return {.changed = std::exchange(seen_activity_, node_.activity()) != node_.activity(),
          .more = more || ring_has_more,
          .next = std::min({attended ? attended_until_ : base::kNever, links_due_, strands_due,
                            node_.next_tick()})};
}

// While callers spin, and for a moment after, peers ring no bell: a caller that is between two
// receives would otherwise lose its message to the progress thread, at the cost of two wake-ups.
EventLoop::Driver::Rings Engine::Attend(bool attends) {
  attends = attends && handoffs_->rings();
  attended_until_ = attends ? node_.now() + config_.spin + kAttentionSpan : base::Time::min();
  return attends ? handoffs_->rings() : nullptr;
}

int Engine::InboxDescriptor() {
  if (!inbox_event_) {
    RequirePhase();
    inbox_event_ = io::Fd::Open([] { return ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
    io::RequireResource(static_cast<bool>(inbox_event_), "make an eventfd");
  }
  return inbox_event_.get();
}

protocol::Session* Engine::Usable(protocol::PeerId peer) {
  protocol::Session* session = node_.Find(peer);
  const bool up = session != nullptr && session->state() == protocol::PeerState::kUp;
  return up && !handoffs_->HasHungUp(peer) ? session : nullptr;
}

protocol::Post Engine::Address(protocol::PeerId to, protocol::Parcel parcel,
                               const memory::Slot* slot, bool exclusive, base::Time started,
                               protocol::OnOutcome on_outcome) {
  const Path path = slot == nullptr
                        ? Path::kInline
                        : directory_.Find(to)->route.PathFrom(slot->tier).value_or(Path::kInline);
  if (slot != nullptr && slot->use.kind != "ticket")
    slot->use = {"sent", parcel.contents->request_id, to};
  protocol::Post post{.may_embed = slot == nullptr};
  if (path != Path::kInline) {
    post.loan = handoffs_->Lend(to, *slot, std::exchange(parcel.payload, {}), exclusive);
  }
  const bool is_pulled =
      path == Path::kInline && slot != nullptr && slot->tier == memory::Tier::kArena;
  const auto unpulled = static_cast<std::int64_t>(is_pulled ? slot->size : 0);
  if (is_pulled) duplex_staging_.AddUnpulled(unpulled);
  post.on_outcome = [this, path, started, unpulled, bytes = parcel.contents->layout.nbytes(),
                     then = std::move(on_outcome)](const std::optional<Error>& failure) {
    if (unpulled != 0) duplex_staging_.AddUnpulled(-unpulled);
    if (failure) {
      counters_.Count(*failure);
    } else {
      counters_.of(path).sent_bytes += bytes;
      counters_.of(path).transfers.Observe(node_.now() - started);
    }
    if (then) then(failure);
  };
  post.parcel = std::move(parcel);
  return post;
}

void Engine::Retire(std::uint64_t segment) {
  const EventLoop::Section section(reactor_);
  if (phase_ >= Phase::kStopping) return;
  for (const auto& [peer, lender] : handoffs_->lenders()) lender->Retire(segment);
}

void Engine::Refuse(std::string_view from, std::string_view why) {
  counters_.Count(Corrupt(""));
  if (refusal_log_.Allow())
    base::Log(LogLevel::kWarning, "{} refused input from {}: {}", base::Quote(self().name), from,
              why);
}

std::optional<Error> Engine::Flush(EventLoop::Section& section, base::Time deadline) {
  const std::uint64_t last = deliveries_.last_id();
  std::string slow;
  const bool done = section.WaitUntil(deadline, [&] {
    if (deliveries_.AllDoneThrough(last)) return true;
    for (const auto& [id, session] : node_.sessions()) {
      if (session->has_unsettled()) session->RequestAck();
    }
    return false;
  });
  if (done) return deliveries_.TakeUnseen();
  for (const auto& [id, session] : node_.sessions()) {
    if (session->has_unsettled() && slow.size() < kKiB)
      slow += (slow.empty() ? ", waiting for " : ", ") + base::Quote(session->peer().name);
  }
  return Timeout(fmt::format("{} still has {} sends under way{}", base::Quote(self().name),
                             deliveries_.pending(), slow));
}

std::optional<Error> Engine::Close(base::Time deadline) {
  std::optional<Error> failure;
  {
    EventLoop::Section section(reactor_);
    if (phase_ != Phase::kOpen) {
      // The first to close waits for the callbacks, so they cannot wait for it.
      section.WaitUntil(deadline,
                        [&] { return phase_ == Phase::kClosed || task_queues_.IsCalledByTask(); });
      return std::nullopt;
    }
    phase_ = Phase::kFlushing;
    section.Changed();
    failure = Flush(section, deadline);

    phase_ = Phase::kStopping;
    section.Changed();
    switchboard_->StopGreeting();
    send_order_.GiveUp(Closed(fmt::format("{} closed first", base::Quote(self().name))));
    if (const std::size_t unread = node_.inbox().messages()) {
      base::Log(LogLevel::kInfo, "{} closes with {} messages unread", base::Quote(self().name),
                unread);
    }
    node_.SayBye();
    section.WaitUntil(std::min(deadline, section.now() + kGoodbye),
                      [&] { return node_.sessions().empty(); });
    node_.Close();
  }
  reactor_.Stop();
  // Before the loans end with their sockets: from here on, nothing that a peer may still be
  // reading can be handed out again.
  staging_.Close();
  task_queues_.Finish();

  EventLoop::Section section(reactor_);
  window_.reset();
  switchboard_.reset();
  handoffs_.reset();
  presence_.reset();
  phase_ = Phase::kClosed;
  section.Changed();
  auto late = deliveries_.TakeUnseen();
  if (!failure) return late;
  if (!late) return failure;
  // The sends that the flush gave up on have now failed, which says more than its timeout.
  if (failure->code() == ErrorCode::kTimeout)
    return Error(late->code(), fmt::format("{}: {}", failure->what(), late->what()));
  return failure;
}

}  // namespace tensorferry::internal
