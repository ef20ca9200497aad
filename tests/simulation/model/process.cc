#include "simulation/model/process.h"

#include <utility>

#include "channel/chunked/chunked_channel.h"
#include "channel/embedded/embedded_channel.h"
#include "simulation/model/remote_read_channel.h"

namespace tensorferry::simulation {
namespace {

using protocol::PeerState;

constexpr Duration kSilenceAfterHangUp = 50ms;
constexpr Duration kGoodbye = 200ms;

protocol::Profile NewProfile(World& world, PeerId id, std::string name) {
  constexpr std::array<std::uint64_t, 4> kInboxes = {kKiB, 64 * kKiB, 3 * kMiB, kGiB};
  return {.peer = {.name = std::move(name), .instance = id},
          .inbox_max = world.Pick(kInboxes),
          .paths = protocol::PathSet().With(Path::kShm).With(Path::kInline),
          .peer_timeout = world.Percent(50) ? kPeerTimeout : 2 * kPeerTimeout};
}

}  // namespace

Process::Process(const Setting& setting, PeerId id, std::string name, std::uint64_t machine)
    : world_(setting.world),
      network_(setting.network),
      ledger_(setting.ledger),
      machine_(machine),
      profile_(NewProfile(world_, id, std::move(name))),
      arena_(world_, id, setting.take_block) {
  node_.emplace(profile_, kRequestTtl, static_cast<Host&>(*this), channels_, world_.now());
  channels_.Start(node_->sessions, [this](channel::Host& host) { return MakeChannels(host); }, {});
  network_.Add(*this);
  world_.Trace("{} starts as {} on machine {}", id, profile_.peer.name, machine);
}

std::vector<std::unique_ptr<channel::Channel>> Process::MakeChannels(channel::Host& host) {
  std::vector<std::unique_ptr<channel::Channel>> all;
  const auto add = [&](auto made) {
    auto* const added = made.get();
    all.push_back(std::move(made));
    return added;
  };
  embedded_ = add(std::make_unique<channel::EmbeddedChannel>());
  loans_ = add(std::make_unique<LoanChannel>(world_, network_, *this));
  // A loan that cannot be mapped passes over this one, which needs a descriptor of its own.
  remote_reads_ = add(std::make_unique<RemoteReadChannel>(world_, network_, *this, host));
  chunked_ = add(std::make_unique<channel::ChunkedChannel>(host, CopyChunk));
  return all;
}

void Process::At(Time when, World::Event event) {
  world_.At(when, [this, event = std::move(event)]() mutable {
    if (!node_) return;
    if (paused() || !backlog_.empty()) return backlog_.push_back(std::move(event));
    Step(event);
  });
}

void Process::Step(const World::Event& event) {
  if (!node_) return;
  node_->context.now = world_.now();
  event();
  RunPending();
}

void Process::RunPending() {
  for (bool more = true; more;) {
    NoteCancellations();
    more = channels_.Advance();
    more = node_->coordinator.Advance() || more;
  }
  const std::uint64_t losses = node_->receive_queue.unknown_losses();
  if (std::exchange(unknown_losses_, losses) != losses) ledger_.OnUnknownLoss(id(), kRequestTtl);

  if (state_ == State::kClosing && (node_->sessions.all().empty() || world_.now() >= close_by_)) {
    node_->coordinator.Close();
    world_.Require(ledger_.AllDecided(id()), "promise 2: {} closed with a send undecided", id());
    return Stop(State::kClosed);
  }
  const Time next = std::min(node_->coordinator.NextTick(), channels_.next_tick());
  if (timer_ > world_.now() && timer_ <= next) return;
  timer_ = next;
  if (timer_ != base::kNever) At(timer_, [] {});
}

void Process::NoteCancellations() {
  for (const std::string& request : kRequests) {
    if (node_->requests.Cancellation(request)) ledger_.OnUnwanted(id(), request);
  }
}

void Process::Pause(Duration span) {
  world_.Trace("{} pauses for {}s", id(), base::Seconds(span));
  paused_until_ = world_.now() + span;
  world_.At(paused_until_, [this] { Wake(); });
}

void Process::Wake() {
  if (paused()) return;
  // A process may wake to its sockets or to its timer.
  if (world_.Percent(50)) Step([] {});
  for (const World::Event& event : std::exchange(backlog_, {})) Step(event);
}

void Process::Close() {
  world_.Trace("{} closes", id());
  state_ = State::kClosing;
  close_by_ = world_.now() + kGoodbye;
  At(close_by_, [] {});
  Step([this] {
    ledger_.OnClosing(id());
    node_->coordinator.SayBye();
  });
}

void Process::Crash() {
  world_.Trace("{} dies", id());
  Stop(State::kDead);
}

void Process::Stop(State state) {
  state_ = state;
  arena_.Freeze();
  node_.reset();
  backlog_.clear();
  channels_.Stop();
}

void Process::OnHello(const Process& peer) {
  if (state_ != State::kOpen) return;
  world_.Trace("{} hears the hello of {}", id(), peer.id());
  PeerId& last = last_of_name_[peer.name()];
  if (last != 0 && last < peer.id())
    node_->sessions.End(last, PeerState::kGone, "has been restarted");
  last = std::max(last, peer.id());
  node_->sessions.Connect(peer.profile_);
}

void Process::OnHangUp(PeerId peer) {
  hung_up_.insert(peer);
  At(world_.now() + kSilenceAfterHangUp,
     [this, peer] { node_->sessions.End(peer, PeerState::kGone, "has died"); });
}

protocol::Session* Process::Usable(PeerId peer) {
  protocol::Session* session = node_->sessions.Find(peer);
  const bool up = session != nullptr && session->state() == PeerState::kUp;
  return up && state_ == State::kOpen && !hung_up_.contains(peer) ? session : nullptr;
}

protocol::OutboundMessage Process::Prepare(PeerId to, protocol::StagedMessage staged,
                                           bool exclusive) {
  const std::uint64_t size = staged.header->layout.end();
  channel::Channel* channel = nullptr;
  if (size == 0 || (size <= channel::kMaxEmbeddedBytes && world_.Percent(85))) {
    world_.Count("embedded");
    channel = embedded_;
    staged.payload = staged.payload.Part(0, size);
  } else if (loans_->Reaches(to) && world_.Percent(70)) {
    world_.Count("lent");
    channel = loans_;
  } else if (world_.Percent(50)) {
    world_.Count("read remotely");
    channel = remote_reads_;
  } else {
    world_.Count("pulled");
    channel = chunked_;
  }
  return {staged.header, channel->MakeOffer(to, {&staged.payload, 1}, exclusive)};
}

}  // namespace tensorferry::simulation
