// The end of a run.

#include <algorithm>

#include "simulation/model/cluster.h"

namespace tensorferry::simulation {
namespace {

constexpr Duration kLook = kPeerTimeout / 8;
constexpr Duration kTimeToRecover = 25 * kPeerTimeout;

}  // namespace

void Cluster::Calm() {
  world_.Trace("the faults end");
  network_.Heal();
  board_.is_stormy = false;
  const auto is_open = [](Worker* one) { return one->process().state() == Process::State::kOpen; };
  while (world_.failure().empty() && !std::all_of(seats_.begin(), seats_.end(), is_open)) {
    world_.RunFor(kLook);
  }
  const auto for_each_pair = [this](const auto& visit) {
    for (Worker* from : seats_) {
      for (Worker* to : seats_) {
        if (from != to && world_.failure().empty()) visit(*from, to->process());
      }
    }
  };
  // One new connection has to be enough.
  for_each_pair([&](Worker& from, Process& to) {
    if (from.process().id() < to.id()) network_.Connect(from.process(), to);
  });
  AwaitSettling();

  for_each_pair([](Worker& from, Process& to) {
    from.process().Step([&] { from.Send({to.id()}, "", 1h); });
  });
  AwaitSettling();
  for_each_pair([&](Worker& from, Process& to) {
    world_.Require(ledger_.LastWasDelivered(from.process().id(), to.id()),
                   "after healing, a message from {} to {} failed", from.process().id(), to.id());
  });
  for (Worker* worker : seats_) {
    if (world_.failure().empty()) RequireNoWaitingGets(*worker);
  }
}

void Cluster::AwaitSettling() {
  const Time deadline = world_.now() + kTimeToRecover;
  while (world_.failure().empty()) {
    world_.RunFor(kLook);
    for (Worker& worker : workers_) worker.Tidy();
    std::string unsettled;
    for (Worker* worker : seats_) {
      // A get by key waits for as long as the key is not put.
      for (const auto& wanted : worker->WantedKeys()) {
        Worker& owner = workers_[wanted.first - 1];
        if (!owner.process().paused()) owner.process().Step([&] { owner.Put(wanted.second); });
      }
    }
    for (Worker* worker : seats_) {
      if (unsettled.empty()) unsettled = Unsettled(*worker);
    }
    if (unsettled.empty()) return;
    world_.Require(world_.now() < deadline, "long after healing, {}", unsettled);
  }
}

// What is still to happen, if anything.
std::string Cluster::Unsettled(Worker& worker) {
  Process& process = worker.process();
  const auto has = [&](std::string_view what) {
    return fmt::format("{} still has {}", process.id(), what);
  };
  if (process.paused()) return has("not woken");
  if (worker.is_staging()) return has("a send that is being staged");
  if (!ledger_.AllDecided(process.id())) return has("a send with no outcome");
  if (worker.has_calls()) return has("a call with no answer");
  for (Worker* other : seats_) {
    if (other == &worker) continue;
    const std::string what = Unsettled(process, other->process());
    if (!what.empty()) return has(fmt::format("{} {}", what, other->process().id()));
  }
  if (process.node().tickets.size() != 0) return has("a ticket");
  if (process.arena().live_slots() != 0) return has("a slot in use");
  if (process.node().requests.size() != 0) return has("a request in its tables");
  return "";
}

std::string Cluster::Unsettled(Process& sender, Process& receiver) const {
  const protocol::Session* session = sender.Usable(receiver.id());
  const protocol::Session* back = receiver.Usable(sender.id());
  if (session == nullptr || back == nullptr) return "no session with";
  if (session->outbox().unacknowledged() != 0) return "entries unsettled at";
  const auto waiting = session->outbox().credit().waiting();
  if (waiting.messages != 0 || waiting.bytes() != 0) return "credit out at";
  if (!ledger_.AllAccountedFor(sender.id(), receiver.id())) return "a message silently missing at";
  return "";
}

// No call is pending, so a get that a put wakes was left behind.
void Cluster::RequireNoWaitingGets(Worker& worker) {
  Process& process = worker.process();
  process.Step([&] {
    for (const std::string& key : kKeys) worker.Put(key);
    world_.Require(!process.node().tickets.has_decisions(),
                   "{} keeps a get whose caller has stopped waiting", process.id());
  });
}

}  // namespace tensorferry::simulation
