#include "simulation/model/cluster.h"

#include <algorithm>

namespace tensorferry::simulation {
namespace {

constexpr int kSteps = 150;

// Often longer than a peer will wait.
constexpr Duration kLongestFault = 3 * kPeerTimeout;

}  // namespace

Cluster::Cluster(World& world, BlockPool& blocks)
    : world_(world),
      setting_{world, network_, ledger_, [this, &blocks] { return blocks.Get(blocks_taken_++); }},
      machines_(1 + world.Below(2)),
      seats_(world.Percent(10) ? 4 : 2 + world.Below(2)) {
  for (std::size_t seat = 0; seat < seats_.size(); ++seat) Start(seat);
}

// Views and leases point into other workers, so all must go before any worker does.
Cluster::~Cluster() {
  for (Worker& worker : workers_) worker.process().arena().Freeze();
  world_.Stop();
  for (Worker& worker : workers_) worker.Crash();
}

void Cluster::Start(std::size_t seat) {
  Worker& worker = workers_.emplace_back(setting_, board_, workers_.size() + 1,
                                         fmt::format("w{}", seat), world_.Below(machines_));
  seats_[seat] = &worker;
  for (Worker* other : seats_) {
    if (other != nullptr && other != &worker) network_.Connect(worker.process(), other->process());
  }
}

void Cluster::Storm() {
  // Each run has only some kinds of fault, so that the harsh ones do not drown the subtle ones.
  std::vector<Fault> faults;
  for (int kind = 0; kind < static_cast<int>(Fault::kCount); ++kind) {
    if (world_.Percent(50)) faults.push_back(static_cast<Fault>(kind));
  }
  const std::uint64_t fault_rate = faults.empty() ? 0 : 1 + world_.Below(12);

  for (int step = 0; step < kSteps; ++step) {
    world_.RunFor(world_.UpTo(world_.Percent(20) ? kPeerTimeout / 4 : 1ms));
    const std::size_t seat = world_.Below(seats_.size());
    Worker& worker = *seats_[seat];
    Worker& other = *seats_[(seat + 1 + world_.Below(seats_.size() - 1)) % seats_.size()];
    Process& process = worker.process();
    if (process.state() != Process::State::kOpen || process.paused()) continue;
    if (world_.Percent(fault_rate)) {
      Inflict(world_.Pick(faults), worker, other);
    } else if (process.Usable(other.process().id()) == nullptr && world_.Percent(30)) {
      network_.Connect(process, other.process());
    } else {
      process.Step([&] { Work(worker, other); });
    }
  }
}

void Cluster::Work(Worker& worker, Worker& other) {
  const std::uint64_t roll = world_.Below(100);
  if (roll < 40) {
    std::vector<PeerId> to = {other.process().id()};
    if (world_.Percent(25)) to.push_back(world_.Pick(seats_)->process().id());
    const Duration ttl = world_.Percent(25) ? world_.UpTo(kPeerTimeout / 4) : Duration(1h);
    worker.Send(to, world_.Percent(10) ? "" : world_.Pick(kRequests), ttl);
    if (world_.Percent(8)) worker.SendBurst(to, ttl);
  } else if (roll < 60) {
    worker.Receive();
  } else if (roll < 75) {
    // Views outlive a close.
    Worker& holder = world_.Percent(30) ? world_.Pick(workers_) : worker;
    if (!holder.process().paused()) holder.ReleaseView();
  } else if (roll < 82) {
    worker.Put(world_.Percent(50) ? std::optional(world_.Pick(kKeys)) : std::nullopt);
  } else if (roll < 92) {
    worker.Call(other.process().id());
  } else {
    worker.EndCall();
  }
}

void Cluster::Inflict(Fault fault, Worker& worker, Worker& other) {
  Process& process = worker.process();
  const PeerId peer = other.process().id();
  switch (fault) {
    case Fault::kReconnect:
      return network_.Connect(process, other.process());
    case Fault::kPartition: {
      const Duration span = world_.UpTo(kLongestFault);
      network_.Cut(process.id(), peer, span);
      if (world_.Percent(60)) network_.Cut(peer, process.id(), span);
      return;
    }
    case Fault::kPause:
      return process.Pause(world_.UpTo(kLongestFault));
    case Fault::kCrash:
      worker.Crash();
      return Replace(worker, world_.UpTo(kPeerTimeout));
    case Fault::kClose:
      process.Close();
      return Replace(worker, kPeerTimeout);
    case Fault::kForget:
      return process.Step(
          [&] { process.node().sessions.End(peer, protocol::PeerState::kGone, "was forgotten"); });
    case Fault::kCancel:
      return process.Step([&] { worker.Cancel(); });
    default:
      return process.Step([&] { worker.Discard(); });
  }
}

void Cluster::Replace(Worker& worker, Duration after) {
  const auto seat = std::find(seats_.begin(), seats_.end(), &worker) - seats_.begin();
  world_.At(world_.now() + after, [this, seat] { Start(seat); });
}

}  // namespace tensorferry::simulation
