#include "simulation/flow/world.h"

#include <algorithm>
#include <stdexcept>

namespace tensorferry::pipeline::flow {
namespace {

using Phase = Flow::Phase;

void Require(bool holds, const char* otherwise) {
  if (!holds) throw std::logic_error(otherwise);
}

}  // namespace

World::World(std::uint64_t seed, Tally& tally)
    : random_(seed), tally_(tally), flow_(RandomGraph(), *this) {
  parties_.emplace_back().job.emplace(NewJob(Graph::kClient, 0));
  outputs_of_[Graph::kClient] = 1;
  for (std::size_t stage = 0; stage < flow_.graph().stages; ++stage) {
    outputs_of_[stage] = static_cast<int>(Below(12));
    for (std::size_t i = 0, count = 1 + Below(3); i < count; ++i) parties_.push_back({stage});
  }
  for (std::size_t edge = 0; edge < flow_.graph().edges.size(); ++edge) {
    if (flow_.graph().edges[edge].to != Graph::kClient && Below(6) == 0) filtered_.insert(edge);
  }
}

bool World::IsSkipped(std::size_t stage) const {
  for (std::size_t edge = 0; edge < flow_.graph().edges.size(); ++edge) {
    if (flow_.graph().edges[edge].to == stage && !IsEmpty(edge)) return false;
  }
  return true;
}

bool World::IsEmpty(std::size_t edge) const {
  const std::size_t from = flow_.graph().edges[edge].from;
  return filtered_.contains(edge) || (from != Graph::kClient && IsSkipped(from));
}

int World::CountOn(std::size_t edge) const {
  return IsEmpty(edge) ? 0 : outputs_of_.at(flow_.graph().edges[edge].from);
}

Graph World::RandomGraph() {
  Graph graph = Graph::Linear(1 + Below(4));
  for (std::size_t extra = Below(2) * Below(4); extra > 0; --extra) {
    const std::size_t from = Below(graph.stages + 1);
    const std::size_t to = from + Below(graph.stages + 1 - from);
    if (from != 0 || to != graph.stages)
      graph.edges.push_back({graph.edges[from].from, graph.edges[to].to});
  }
  return graph;
}

World::Job World::NewJob(std::size_t stage, std::uint32_t attempt) const {
  Job job{.attempt = attempt};
  const std::vector<Graph::Edge>& edges = flow_.graph().edges;
  for (std::size_t i = 0; i < edges.size(); ++i) {
    if (edges[i].to == stage) job.inputs.try_emplace(i);
    if (edges[i].from == stage)
      job.outputs.emplace(i, Output{{kWindow, edges[i].to == Graph::kClient}});
  }
  return job;
}

void World::Send(ReplicaId from, ReplicaId to, std::function<void()> arrive) {
  links_[{from, to}].push_back(std::move(arrive));
}

void World::Ask(ReplicaId from, const std::function<void()>& arrive) {
  Send(from, kGateway, [=, this] { flow_.ended() ? Cancel(from) : arrive(); });
}

void World::Cancel(ReplicaId replica) {
  Send(kGateway, replica, [=, this] {
    parties_[replica].cancelled = true;
    parties_[replica].job.reset();
  });
}

void World::Direct(std::size_t edge, bool may_start) {
  const auto [from, to] = flow_.graph().edges[edge];
  if (flow_.is_skipped(edge)) {
    const Flow::Stage& target = flow_.stage(to);
    return Send(kGateway, target.replica,
                std::bind_front(&World::OnData, this, kGateway, target.replica, edge,
                                target.attempt, may_start, 0, Item{.end = true}));
  }
  const ReplicaId source = from == Graph::kClient ? kGateway : flow_.stage(from).replica;
  Send(kGateway, source, [=, this, target = flow_.stage(to)] {
    std::optional<Job>& job = parties_[source].job;
    if (!job || !job->outputs.at(edge).outlet.Direct(target.attempt)) return;
    job->outputs.at(edge).receiver = target.replica;
    job->outputs.at(edge).may_start = may_start;
    Flush(source, edge);
  });
}

void World::Start(std::size_t stage, std::uint32_t claim) {
  Send(kGateway, flow_.stage(stage).replica, [=, this, target = flow_.stage(stage)] {
    const std::optional<Job>& job = parties_[target.replica].job;
    if (job && job->attempt == target.attempt && job->claims == claim &&
        job->state == Job::State::kClaimed)
      Allow(target.replica);
  });
}

void World::Recall(std::size_t, ReplicaId replica, std::uint32_t attempt) {
  Send(kGateway, replica, [=, this] {
    std::optional<Job>& job = parties_[replica].job;
    if (!job || job->attempt > attempt) return;
    Require(job->state < Job::State::kAllowed, "a replica that may start was recalled");
    job.reset();
  });
}

void World::OnStageChanged(std::size_t stage, const Flow::Stage& before) {
  const auto weight = [](Phase phase) {
    return phase == Phase::kQueued || phase == Phase::kStarted ? 1 : 0;
  };
  load_ += weight(flow_.stage(stage).phase) - weight(before.phase);
}

Failure World::DescribeLoss(std::size_t) { return {Code::kUnavailable, "lost"}; }

void World::OnEnd(const std::optional<Failure>& failure) {
  ++ends_;
  is_ok_ = !failure;
  if (is_ok_) {
    for (std::size_t stage = 0; stage < flow_.graph().stages; ++stage) {
      Require(finished_.contains(stage) != IsSkipped(stage), "OK, though a stage has not finished");
      tally_.skips += IsSkipped(stage) ? 1 : 0;
    }
    for (const auto& [edge, input] : parties_[kGateway].job.value().inputs)
      Require(input.ended || IsEmpty(edge), "OK, though an edge to the client has not ended");
    return;
  }
  Require(may_fail_, "it failed, though nothing that it needed was lost");
  parties_[kGateway].job.reset();
  for (std::size_t stage = 0; stage < flow_.graph().stages; ++stage) {
    if (flow_.stage(stage).replica != 0) Cancel(flow_.stage(stage).replica);
  }
}

void World::Emit(ReplicaId from, Item item) {
  for (auto& [edge, output] : parties_[from].job.value().outputs) {
    if (filtered_.contains(edge)) {
      output.outlet.Grant(0);
      if (item.end) Send(from, kGateway, [this, skipped = edge] { flow_.OnSkip(skipped); });
      continue;
    }
    if (!std::exchange(output.announced, true) && output.outlet.keeps())
      Ask(from, [this, reached = edge] { flow_.OnReach(reached); });
    output.outlet.Add(item, item.end ? 0 : 1);
    Flush(from, edge);
  }
}

void World::Flush(ReplicaId from, std::size_t edge) {
  Output& output = parties_[from].job.value().outputs.at(edge);
  output.outlet.Flush([&](std::uint64_t serial, Item item) {
    Send(from, output.receiver,
         std::bind_front(&World::OnData, this, from, output.receiver, edge, output.outlet.attempt(),
                         output.may_start, serial, item));
  });
}

// The replica has leave to start, and may or may not have a thread.
void World::Allow(ReplicaId replica) {
  Job& job = parties_[replica].job.value();
  job.state = Below(3) == 0 ? Job::State::kUnclaimed : Job::State::kAllowed;
  if (job.state == Job::State::kAllowed) return;
  Send(replica, kGateway,
       [=, this, attempt = job.attempt] { flow_.OnQueued(parties_[replica].stage, attempt); });
}

void World::OnData(ReplicaId from, ReplicaId to, std::size_t edge, std::uint32_t attempt,
                   bool may_start, std::uint64_t serial, Item item) {
  Party& party = parties_[to];
  std::optional<Job>& job = party.job;
  if (job && job->attempt < attempt) job.reset();
  if (party.cancelled || (job ? job->attempt != attempt : serial != 0 || to == kGateway)) return;
  if (!job) {
    job.emplace(NewJob(party.stage, attempt));
    if (may_start) Allow(to);
  }
  Input& input = job.value().inputs.at(edge);
  if (!input.inlet.Accept(serial)) {
    // Only a recall can have dropped its first messages.
    Require(!flow_.IsCurrent(party.stage, attempt), "an edge has a gap");
    return;
  }
  input.sender = from;
  input.ended = item.end;
  if (serial == 0 && job->state == Job::State::kRunning) GiveCredit(to, edge, 0);
  if (!item.end) return input.unread.push_back(item.value);
  Send(to, kGateway, [=, this] { flow_.OnArrived(edge, attempt); });
}

void World::GiveCredit(ReplicaId from, std::size_t edge, std::uint64_t credit) {
  if (IsEmpty(edge)) return;
  const ReplicaId to = parties_[from].job.value().inputs.at(edge).sender;
  Send(from, to, [=, this] {
    if (auto& job = parties_[to].job) job->outputs.at(edge).outlet.Grant(credit);
  });
}

bool World::Read(ReplicaId replica) {
  for (auto& [edge, input] : parties_[replica].job.value().inputs) {
    if (input.unread.empty()) continue;
    Require(input.unread.front() == input.read++, "a message came twice, or out of order");
    input.unread.pop_front();
    if (const std::uint64_t credit = input.inlet.Read(1)) GiveCredit(replica, edge, credit);
    return true;
  }
  return false;
}

bool World::Work(ReplicaId replica) {
  Party& party = parties_[replica];
  if (!party.alive || !party.job) return false;
  if (replica == kGateway) return Read(replica);
  Job& job = *party.job;
  const std::size_t stage = party.stage;
  const std::uint32_t attempt = job.attempt;
  if (job.state == Job::State::kUnclaimed) {
    job.state = Job::State::kClaimed;
    const std::uint32_t claim = ++job.claims;
    for (std::size_t times = 1 + Below(2); times > 0; --times)
      Ask(replica, [=, this] { flow_.OnClaim(stage, replica, attempt, claim); });
    return true;
  }
  if (job.state == Job::State::kAllowed) {
    Require(!IsSkipped(stage), "a stage has started that no message reaches");
    Require(started_.insert(stage).second, "two replicas have started one stage");
    job.state = Job::State::kRunning;
    for (const auto& [edge, input] : job.inputs) {
      if (input.ended || !input.unread.empty()) GiveCredit(replica, edge, 0);
    }
    return true;
  }
  if (job.state != Job::State::kRunning) return false;
  if (Below(2) == 0 && Read(replica)) return true;
  const bool is_blocked = std::ranges::any_of(
      job.outputs, [](const auto& one) { return one.second.outlet.is_blocked(); });
  if (job.emitted < outputs_of_[stage]) {
    tally_.pauses += is_blocked ? 1 : 0;
    if (is_blocked) return Read(replica);
    Emit(replica, {job.emitted++});
    return true;
  }
  if (Read(replica)) return true;
  if (!std::ranges::all_of(job.inputs, [](const auto& one) { return one.second.ended; }))
    return false;
  for (const auto& [edge, input] : job.inputs)
    Require(input.read == CountOn(edge), "a stage missed a message");
  job.state = Job::State::kDone;
  finished_.insert(stage);
  Emit(replica, {.end = true});
  Send(replica, kGateway, [=, this] { flow_.OnFinished(stage, attempt); });
  return true;
}

bool World::Deliver() {
  if (links_.empty()) return false;
  const auto link = std::next(links_.begin(), static_cast<std::ptrdiff_t>(Below(links_.size())));
  const ReplicaId to = link->first.second;
  const std::function<void()> arrive = std::move(link->second.front());
  link->second.pop_front();
  if (link->second.empty()) links_.erase(link);
  if (parties_[to].alive) arrive();
  return true;
}

bool World::Place(std::size_t stage) {
  std::vector<ReplicaId> known;
  for (ReplicaId id = 1; id < parties_.size(); ++id) {
    if (parties_[id].stage == stage && !parties_[id].known_lost) known.push_back(id);
  }
  const ReplicaId chosen = known[Below(known.size())];
  const bool has_room = Below(2) == 0;
  // Nobody can tell whether a replica that had leave has used it.
  if (!parties_[chosen].alive) may_fail_ = true;
  flow_.Bind(stage, chosen, has_room);
  return true;
}

bool World::NoticeLoss(ReplicaId replica) {
  Party& party = parties_[replica];
  if (party.alive || std::exchange(party.known_lost, true)) return false;
  const Flow::Stage& stage = flow_.stage(party.stage);
  if (stage.replica == replica && stage.phase != Phase::kQueued) may_fail_ = true;
  flow_.OnLost(replica);
  return true;
}

bool World::Step() {
  const std::size_t count = parties_.size() + flow_.graph().stages;
  const std::size_t first = Below(count);
  if (Below(2) == 0 && Deliver()) return true;
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t index = (first + i) % count;
    if (index < parties_.size()) {
      if (Work(index) || NoticeLoss(index)) return true;
    } else if (const std::size_t stage = index - parties_.size();
               flow_.stage(stage).phase == Phase::kUnbound) {
      return Place(stage);
    }
  }
  return Deliver();
}

// What it had sent is cut short anywhere, and another replica takes its place.
void World::Kill(ReplicaId replica) {
  Party& party = parties_[replica];
  if (!std::exchange(party.alive, false)) return;
  ++kills_;
  if (party.job && party.job->state >= Job::State::kRunning) may_fail_ = true;
  for (auto& [ends, queue] : links_) {
    if (ends.first == replica) queue.resize(Below(queue.size() + 1));
  }
  std::erase_if(links_, [](const auto& link) { return link.second.empty(); });
  parties_.push_back({party.stage});
}

void World::Disturb() {
  const std::size_t stage = Below(flow_.graph().stages);
  const std::size_t what = Below(400);
  if (what < 60 && flow_.CanMove(stage)) {
    ++tally_.moves;
    Place(stage);
  } else if (what == 60 || what == 61) {
    Kill(1 + Below(parties_.size() - 1));
  } else if (what == 62 && Below(4) == 0) {
    may_fail_ = true;
    flow_.Fail({Code::kCancelled, "cancelled"});
  } else if (what == 63 && flow_.stage(stage).replica != 0) {
    if (!flow_.CanMove(stage) || ++refusals_ > 3) may_fail_ = true;
    flow_.OnFailure(stage, flow_.stage(stage).attempt, {Code::kUnavailable, "refused"});
  }
}

void World::CheckRest() {
  Require(ends_ == 1, ends_ == 0 ? "the request hangs" : "the request ended twice");
  Require(load_ == 0, "a replica is still counted as busy");
  for (const Party& party : parties_) {
    if (!party.alive || !party.job || &party == &parties_[kGateway]) continue;
    Require(is_ok_ && party.job->state == Job::State::kDone, "a replica still holds the request");
    // A worker asks the gateway about an output whose receiver has died.
    for (const auto& [edge, output] : party.job->outputs)
      Require(!output.outlet.keeps() || !parties_[output.receiver].alive,
              "a replica still keeps outputs");
  }
  ++(is_ok_ ? tally_.ok : tally_.failed);
  if (!is_ok_) return;
  tally_.ok_after_a_kill += kills_ > 0 ? 1 : 0;
  for (const auto& [edge, input] : parties_[kGateway].job.value().inputs)
    Require(input.read == CountOn(edge), "the client missed a message");
}

void World::Run() {
  Emit(kGateway, {0});
  Emit(kGateway, {.end = true});
  for (int steps = 0; Step(); ++steps) {
    Require(steps < 100'000, "it never comes to rest");
    if (steps < 300) Disturb();
  }
  CheckRest();
}

}  // namespace tensorferry::pipeline::flow
