#include "endpoint/engine.h"

#include <fmt/core.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "base/hot_path.h"
#include "base/text.h"
#include "base/yield.h"
#include "channel/registry.h"
#include "device/registration.h"
#include "endpoint/peers/peer_log.h"
#include "protocol/overtaking.h"
#include "transport/address.h"

namespace tensorferry::internal {
namespace {

// How long Close waits for peers to answer its goodbye, which carries the last acknowledgements.
constexpr Duration kGoodbyeWait = std::chrono::milliseconds(500);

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
  for (const Path path : kAllPaths) {
    if (config.Allows(path)) profile.paths = profile.paths.With(path);
  }
  return profile;
}

}  // namespace

Engine::Engine(std::string name, const Config& config)
    : config_(Applied(config)),
      presence_(std::in_place, std::move(name), config_),
      profile_(ProfileOf(self(), config_)),
      staging_(config_, self().name, presence_->run_dir(), transport::InstanceStem(self().instance),
               [this](std::uint64_t segment) {
                 const EventLoop::Lock lock(loop_);
                 if (state_.phase < Phase::kStopping) channels_.OnSegmentRetired(segment);
               }),
      duplex_staging_(config_, staging_,
                      [this] {
                        const EventLoop::Lock lock(loop_);
                        environment_.CountFallback("two_way", 1);
                      }),
      environment_(state_, loop_, task_queues_, duplex_staging_, peers_, counters_),
      node_(profile_, config_.ttl, *this, channels_, base::Clock::now()),
      rings_(node_.sessions, MalformedHandler()),
      channels_(profile_, environment_),
      stager_(state_, duplex_staging_, task_queues_, StartChannels()),
      reporting_{state_,    loop_,  staging_,  stager_.device_arena(),
                 counters_, peers_, channels_, node_},
      report_server_(std::in_place, reporting_, *presence_, task_queues_),
      zmq_(std::in_place, *presence_, loop_.poller(), node_.sessions, MalformedHandler()),
      transports_{&rings_, &*zmq_},
      finder_(state_, node_.sessions, peers_, channels_, *zmq_, presence_->run_dir()),
      offerer_(channels_, node_.sessions, duplex_staging_, counters_),
      send_order_(state_, finder_, peers_, node_.sessions, node_.requests),
      sending_{state_,  loop_,     task_queues_,   stager_,        counters_,   offerer_,
               finder_, channels_, node_.sessions, node_.requests, send_order_, deliveries_},
      receiving_{state_,
                 loop_,
                 finder_,
                 peers_,
                 node_.sessions,
                 node_.requests,
                 node_.receive_queue,
                 node_.ticket_calls},
      ticketing_{state_,
                 loop_,
                 task_queues_,
                 stager_,
                 offerer_,
                 receiving_,
                 finder_,
                 channels_,
                 node_.requests,
                 node_.tickets,
                 node_.ticket_replies} {
  if (config_.cuda_device) device::StartRegistration(*config_.cuda_device);
  if (config_.arena_max) staging_.Warm();
  try {
    loop_.Start(*this, config_.lane == Lane::kRing ? config_.spin : Duration::zero());
    if (config_.metrics_listen.empty()) return;
    exporter_.emplace(config_.metrics_listen,
                      metrics::Probes{.snapshot = [this] { return TakeSnapshot(reporting_); },
                                      .healthy = [this] { return loop_.IsAlive(); },
                                      .ready = [this] { return state_.phase == Phase::kOpen; }});
    metrics_address_ = exporter_->address();
  } catch (...) {
    Stop(base::Clock::now());
    throw;
  }
}

Engine::~Engine() { Close(Duration::zero()); }

// No other thread is there yet.
const channel::Route& Engine::StartChannels() {
  const auto make = [this](channel::Host& host) TF_NO_THREAD_SAFETY_ANALYSIS {
    const auto contact_with = [this](protocol::PeerId peer)
                                  TF_LOCKED { return zmq_->ContactWith(peer); };
    return channel::MakeChannels(
        {host, config_, loop_.poller(), *presence_, staging_, rings_, contact_with});
  };
  profile_.gives_room_in_order = duplex_staging_.gives_room_in_order();
  channels_.Start(node_.sessions, make, config_.channels);
  return channels_.own_route();
}

transport::OnPeerMalformed Engine::MalformedHandler() {
  return [this](protocol::PeerId from, std::string_view why) TF_LOCKED { OnMalformed(from, why); };
}

void Engine::RefuseInChild() const {
  throw Closed(fmt::format(
      "the endpoint {} belongs to the parent of this forked process, which must make its own",
      base::Quote(self().name)));
}

EventLoop::Step Engine::Advance() {
  EventLoop::Step step;
  for (transport::Transport* transport : transports_) {
    const transport::Transport::Progress progress = transport->Advance();
    step.more = step.more || progress.more;
    step.next = std::min(step.next, progress.next);
  }
  step.more = channels_.Advance() || step.more;
  if (state_.phase < Phase::kStopping) step.next = std::min(step.next, send_order_.Advance());
  step.more = node_.coordinator.Advance() || step.more || zmq_->Outlook().more;
  if (task_queues_.any_missing() && !task_queues_.StartMissing())
    step.next = std::min(step.next, node_.context.now + kThreadRetry);
  step.next = std::min(step.next, NextTick());
  if (inbox_event_) UpdateInboxEvent();
  return step;
}

TF_HOT_PATH EventLoop::Step Engine::Outlook() {
  const transport::Transport::Progress ring = rings_.Outlook();
  const transport::Transport::Progress zmq = zmq_->Outlook();
  if (inbox_event_) UpdateInboxEvent();
  return {.more = ring.more || zmq.more || channels_.has_work() || send_order_.owes_gaps() ||
                  node_.coordinator.HasWork() || task_queues_.any_missing(),
          .next = std::min({ring.next, zmq.next, NextTick()})};
}

base::Time Engine::NextTick() {
  return std::min(channels_.next_tick(), node_.coordinator.NextTick());
}

void Engine::UpdateInboxEvent() {
  const bool readable = !node_.receive_queue.inbox().empty() || state_.phase != Phase::kOpen;
  if (std::exchange(inbox_event_set_, readable) == readable) return;
  eventfd_t ignored = 0;
  readable ? ::eventfd_write(inbox_event_.get(), 1) : ::eventfd_read(inbox_event_.get(), &ignored);
}

void Engine::Transmit(protocol::PeerId to, const protocol::Batch& batch) {
  for (transport::Transport* transport : transports_) {
    if (transport->Send(to, batch)) return;
  }
}

void Engine::Transmit(protocol::PeerId to, const pb::Frame& frame, const protocol::Region* bytes) {
  for (transport::Transport* transport : transports_) {
    if (transport->Send(to, frame, bytes)) return;
  }
}

void Engine::OnPeer(const protocol::Profile& profile, protocol::PeerState state,
                    std::string_view why) {
  const protocol::PeerId id = profile.peer.instance;
  if (state == protocol::PeerState::kOpening) {
    return peers_.Add({.peer = profile.peer,
                       .same_node = channels_.Connect(profile).same_node,
                       .changed = node_.context.now});
  }
  const PeerTable::Entry& entry = *peers_.Find(id);
  const channel::Route& route = *channels_.RouteTo(id);
  if (state == protocol::PeerState::kUp && entry.up_since == 0 && !route.reason.empty())
    environment_.CountFallback(route.reason, 1);
  LogPeerChange(state_, entry, route, state, why);
  peers_.Update(id, state, why, node_.context.now);
  if (state != protocol::PeerState::kGone) return;
  channels_.Disconnect(id);
  for (transport::Transport* transport : transports_) transport->Forget(id);
}

void Engine::OnReceived(const protocol::InboundMessage& message) {
  counters_.of(message.path).received_bytes += message.header->layout.nbytes();
  if (protocol::IsSmallPayload(message.payload.size)) base::NoteSmallMessage(node_.context.now);
}

void Engine::OnLateFailure(const protocol::EntryId& message, const Error& error) {
  counters_.Count(error.code());
  deliveries_.OnLateFailure(message, error);
}

void Engine::Cancel(const std::string& request_id) {
  const EventLoop::Lock lock(Own().loop_);
  state_.RequirePhase();
  node_.coordinator.Cancel(request_id);
}

int Engine::InboxDescriptor() {
  const EventLoop::Lock lock(Own().loop_);
  if (!inbox_event_) {
    state_.RequirePhase();
    inbox_event_ = io::Fd::Open([] { return ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
    io::RequireResource(static_cast<bool>(inbox_event_), "make an eventfd");
  }
  return inbox_event_.get();
}

Reachability Engine::ReachabilityOf(protocol::PeerId peer) {
  const EventLoop::Lock lock(Own().loop_);
  if (state_.phase == Phase::kClosed) return Reachability::kLost;
  if (finder_.Usable(peer) != nullptr)
    return zmq_->IsConnected(peer) ? Reachability::kConnected : Reachability::kCutOff;
  const protocol::Session* session = node_.sessions.Find(peer);
  const bool is_lost = session != nullptr && session->state() == protocol::PeerState::kLost;
  return is_lost ? Reachability::kLost : Reachability::kUnknown;
}

std::optional<Error> Engine::Close(std::optional<Duration> timeout) {
  if (fork_stamp_.inherited()) return std::nullopt;
  auto failure = Stop(state_.Deadline(timeout));
  const base::MutexLock lock(exporter_mutex_);
  exporter_.reset();
  return failure;
}

bool Engine::IsAnyPeerOwedNews() {
  for (const auto& [id, session] : node_.sessions.all()) {
    if (finder_.Usable(id) != nullptr && session->outbox().has_news() && zmq_->IsConnected(id))
      return true;
  }
  return false;
}

// A get waits for its aborted fetch to end, which takes the event loop. That get may be in a
// callback, which Stop goes on to wait for.
void Engine::AwaitLentTargets() {
  const auto any_held = [this] {
    const EventLoop::Lock lock(loop_);
    return channels_.holds_lent_targets();
  };
  while (any_held()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

std::optional<Error> Engine::Stop(base::Time deadline) {
  std::optional<Error> failure;
  {
    EventLoop::Lock lock(loop_);
    if (state_.phase != Phase::kOpen) {
      // The first to close waits for the callbacks, so they cannot wait for it.
      lock.WaitUntil(deadline, [&] {
        return state_.phase == Phase::kClosed || task_queues_.IsCalledByTask();
      });
      return std::nullopt;
    }
    state_.phase = Phase::kFlushing;
    lock.Changed(Topic::Kind::kEverything);
    failure = Flush(sending_, lock, deadline);

    state_.phase = Phase::kStopping;
    lock.Changed(Topic::Kind::kEverything);
    zmq_->StopGreeting();
    const bool owes_gaps =
        send_order_.GiveUp(Closed(fmt::format("{} closed first", base::Quote(self().name))));
    const std::size_t unread = node_.receive_queue.inbox().messages();
    if (unread != 0) {
      base::Log(LogLevel::kInfo, "{} closes with {} messages unread", base::Quote(self().name),
                unread);
    }
    node_.coordinator.SayBye();
    // News of a loss must get out, however short the timeout.
    const base::Time until = lock.now() + kGoodbyeWait;
    lock.WaitUntil(owes_gaps || unread != 0 ? until : std::min(deadline, until),
                   [&]() TF_LOCKED { return node_.sessions.all().empty(); });
    // What has not reached a slow or stopped peer by the time that we disconnect is lost.
    lock.WaitUntil(deadline, [&]() TF_LOCKED { return !IsAnyPeerOwedNews(); });
    node_.coordinator.Close();
  }
  AwaitLentTargets();
  loop_.Stop();
  // Before the loans end with their channel: from here on, nothing that a peer may still be
  // reading can be handed out again.
  staging_.Close();
  stager_.device_arena().Close();
  task_queues_.Finish();

  EventLoop::Lock lock(loop_);
  report_server_.reset();
  zmq_.reset();
  channels_.Stop();
  rings_.Advance();  // This lets go of the rings, whose ends have gone with the channels.
  presence_.reset();
  state_.phase = Phase::kClosed;
  lock.Changed(Topic::Kind::kEverything);
  auto late = deliveries_.TakeUnseen();
  if (!failure) return late;
  if (!late) return failure;
  // The sends that the flush gave up on have now failed, which says more than its timeout.
  if (failure->code() == ErrorCode::kTimeout)
    return Error(late->code(), fmt::format("{}: {}", failure->what(), late->what()));
  return failure;
}

}  // namespace tensorferry::internal
