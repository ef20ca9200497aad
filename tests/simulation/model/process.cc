#include "simulation/model/process.h"

#include <utility>

namespace tensorferry::simulation {
namespace {

using protocol::PeerState;

constexpr Duration kLastWords = 50ms;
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
  node_.emplace(profile_, kRequestTtl, static_cast<Host&>(*this), world_.now());
  network_.Add(*this);
  world_.Trace("{} starts as {} on machine {}", id, profile_.peer.name, machine);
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
  node_->SetTime(world_.now());
  event();
  Settle();
}

void Process::Settle() {
  do {
    NoteCancellations();
    if (node_->next_tick() <= world_.now()) node_->Tick();
  } while (node_->Drain());
  if (std::exchange(unknown_losses_, node_->counts().unknown_losses) !=
      node_->counts().unknown_losses)
    ledger_.OnUnknownLoss(id(), kRequestTtl);

  if (state_ == State::kClosing && (node_->sessions().empty() || world_.now() >= close_by_)) {
    node_->Close();
    world_.Require(ledger_.AllDecided(id()), "promise 2: {} closed with a send undecided", id());
    return Stop(State::kClosed);
  }
  if (timer_ > world_.now() && timer_ <= node_->next_tick()) return;
  timer_ = node_->next_tick();
  if (timer_ != base::kNever) At(timer_, [] {});
}

void Process::NoteCancellations() {
  for (const std::string& request : kRequests) {
    if (node_->Cancellation(request)) ledger_.OnUnwanted(id(), request);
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
    node_->SayBye();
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
  for (const auto& [peer, handoff] : borrowing_) handoff->CloseBorrower();
  for (const auto& [peer, handoff] : lending_) {
    handoff->CloseLender();
    Process& borrower = network_.Find(peer);
    borrower.At(world_.now() + world_.UpTo(1ms), [this, &borrower] { borrower.OnHangUp(id()); });
  }
}

void Process::OnHello(const Process& peer) {
  if (state_ != State::kOpen) return;
  world_.Trace("{} hears the hello of {}", id(), peer.id());
  PeerId& last = last_of_name_[peer.name()];
  if (last != 0 && last < peer.id()) node_->End(last, PeerState::kGone, "has been restarted");
  last = std::max(last, peer.id());
  node_->Connect(peer.profile_);
}

void Process::OnHangUp(PeerId peer) {
  hung_up_.insert(peer);
  At(world_.now() + kLastWords, [this, peer] { node_->End(peer, PeerState::kGone, "has died"); });
}

protocol::Session* Process::Usable(PeerId peer) {
  protocol::Session* session = node_->Find(peer);
  const bool up = session != nullptr && session->state() == PeerState::kUp;
  return up && state_ == State::kOpen && !hung_up_.contains(peer) ? session : nullptr;
}

protocol::Post Process::Address(PeerId to, protocol::Parcel parcel, bool exclusive) {
  protocol::Post post;
  const auto handoff = lending_.find(to);
  const std::uint64_t size = parcel.contents->layout.end();
  post.may_embed = size == 0 || world_.Percent(85);
  if (post.may_embed && size <= protocol::kMaxEmbeddedBytes) {
    world_.Count("embedded");
  } else if (handoff == lending_.end() || world_.Percent(15)) {
    // Even on one machine, a slot on the heap cannot be lent.
    world_.Count("pulled");
  } else {
    world_.Count("lent");
    post.loan = handoff->second->Lend(std::exchange(parcel.payload, {}), exclusive);
  }
  post.parcel = std::move(parcel);
  return post;
}

}  // namespace tensorferry::simulation
