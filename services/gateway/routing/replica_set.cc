#include "gateway/routing/replica_set.h"

#include <xxhash.h>

#include <algorithm>
#include <tuple>

#include "base/log.h"
#include "base/text.h"
#include "metrics/families.h"

namespace tensorferry::gateway {
namespace {

constexpr Duration kProbeInterval = std::chrono::milliseconds(400);
// A worker that has been silent for this long is chosen last, well before it counts as lost.
constexpr Duration kSuspectAfter = 3 * kProbeInterval;

// Other workers get the address at which the gateway reaches this one, since a name works only on
// the gateway's node.
pb::Party PartyFor(const Peer& sender, const std::string& listed) {
  pb::Party party = pipeline::ToParty(sender);
  if (!listed.starts_with("tcp://")) return party;
  const std::size_t key = sender.address.find('?');
  party.set_address(listed.substr(0, listed.find('?')) +
                    (key == std::string::npos ? "" : sender.address.substr(key)));
  return party;
}

std::string_view Describe(pb::State state) {
  if (state == pb::STATE_STUCK) return "stuck, and gets no requests";
  if (state == pb::STATE_UNHEALTHY) return "unhealthy, and gets no requests";
  return state == pb::STATE_READY ? "ready" : "draining";
}

}  // namespace

double ReplicaSet::Replica::Busyness() const {
  const std::int64_t own = std::max<std::int64_t>(load - std::int64_t{status.paused_requests()}, 0);
  return static_cast<double>(own + status.other_load()) / std::max(status.concurrency(), 1U);
}

bool ReplicaSet::Replica::IsFree() const {
  return status.state() != pb::STATE_UNHEALTHY && !suspect && !was_full && !status.blocked() &&
         (Busyness() < 1 || status.has_free_thread());
}

ReplicaSet::ReplicaSet(const pipeline::Spec& spec, pipeline::Service& service)
    : spec_(spec), service_(service), discovery_(spec) {
  for (const pipeline::StageSpec& stage : spec.stages) {
    definitions_[stage.name] = stage.Digest();
    service.recorder().Add(metrics::kGatewayRestarts, {stage.name}, 0);
    service.recorder().Add(metrics::kGatewayMoves, {stage.name}, 0);
  }
}

void ReplicaSet::Admit(const Peer& sender, const pb::Status& status) {
  replicas_[sender.instance].party = PartyFor(sender, status.address());
  const auto definition = definitions_.find(status.stage());
  if (definition == definitions_.end()) return;
  const std::uint64_t earlier = std::exchange(last_instances_[status.address()], sender.instance);
  if (earlier != 0 && earlier != sender.instance)
    service_.recorder().Add(metrics::kGatewayRestarts, {status.stage()});
  if (definition->second == status.definition()) return;
  base::Log(LogLevel::kWarning,
            "the file of {} gives stage {} another handler, options or concurrency than {} does",
            base::Quote(sender.name), base::Quote(status.stage()), base::Quote(spec_.path));
}

void ReplicaSet::OnStatus(const Peer& sender, const pb::Status& status) {
  if (!replicas_.contains(sender.instance)) {
    const auto [first, last] = listed_.equal_range(status.address());
    const bool expected =
        std::any_of(first, last, [&](const auto& entry) { return entry.second == status.stage(); });
    if (!expected && first != last && wrong_stage_.insert(status.address()).second) {
      base::Log(
          LogLevel::kWarning, "{} is listed for stage {}, but runs {}, so it gets no requests",
          base::Quote(status.address()), base::Quote(first->second), base::Quote(status.stage()));
    }
    // An unexpected worker that is draining is still recorded, since it waits for our release.
    if (!expected && status.state() != pb::STATE_DRAINING) return;
    Admit(sender, status);
  }
  Replica& replica = replicas_.at(sender.instance);
  if (status.state() != replica.status.state() && status.state() != pb::STATE_LOADING) {
    base::Log(LogLevel::kInfo, "{} of stage {} is {}", base::Quote(sender.name),
              base::Quote(status.stage()), Describe(status.state()));
  }
  if (replica.status.epoch() != 0 && status.epoch() != replica.status.epoch())
    replica.has_dropped_all = true;
  replica.was_full = false;
  replica.status = status;
  replica.release_is_due = true;  // It is still running, so an earlier release may have been lost.
  replica.heard = base::Clock::now();
}

std::vector<pb::Party> ReplicaSet::ForgetLost(const std::set<std::uint64_t>& live) {
  const base::Time silent_since =
      base::Clock::now() - std::max(service_.config().peer_timeout / 10 * 9, kSuspectAfter);
  std::vector<pb::Party> lost;
  std::erase_if(replicas_, [&](const auto& entry) {
    const auto& [instance, replica] = entry;
    if (live.contains(instance) && !replica.has_dropped_all &&
        (replica.heard > silent_since || service_.IsReachable(instance)))
      return false;
    base::Log(replica.status.state() == pb::STATE_DRAINING ? LogLevel::kInfo : LogLevel::kWarning,
              "{} of stage {} has gone", base::Quote(replica.party.name()),
              base::Quote(replica.status.stage()));
    lost.push_back(replica.party);
    return true;
  });
  return lost;
}

void ReplicaSet::Tick(const std::function<bool(const Replica&)>& needed) {
  for (auto& [instance, replica] : replicas_) {
    if (replica.status.state() != pb::STATE_DRAINING || !replica.release_is_due || needed(replica))
      continue;
    pb::Envelope envelope;
    envelope.mutable_release();
    service_.SendEnvelope(pipeline::ToPeer(replica.party), envelope);
    replica.dismissed = true;
    replica.release_is_due = false;
  }
  if (base::Clock::now() >= next_probe_) Probe();
  for (const auto& definition : definitions_) {
    const std::string& stage = definition.first;
    const auto mismatched = std::ranges::count_if(replicas_, [&](const auto& entry) {
      const pb::Status& status = entry.second.status;
      return status.stage() == stage && status.definition() != definition.second;
    });
    service_.recorder().Set(metrics::kGatewayMismatched, {stage}, static_cast<double>(mismatched));
    service_.recorder().Set(metrics::kGatewayReplicas, {stage},
                            static_cast<double>(CountReady(stage)));
  }
}

void ReplicaSet::Probe() {
  next_probe_ = base::Clock::now() + kProbeInterval;
  listed_ = discovery_.List();
  std::erase_if(probing_, [&](const auto& entry) { return !listed_.contains(entry.first); });
  std::erase_if(last_instances_, [&](const auto& entry) { return !listed_.contains(entry.first); });
  for (const auto& [address, stage] : listed_) {
    auto& under_way = probing_[address];
    if (!under_way) under_way = std::make_shared<std::atomic<bool>>();
    if (under_way->exchange(true)) continue;
    pb::Envelope envelope;
    envelope.mutable_probe()->set_address(address);
    service_.SendEnvelope(
        address, envelope, [under_way, stage = stage](const std::optional<Error>& error) {
          static base::RateLimit complaints(std::chrono::seconds(10));
          *under_way = false;
          if (error && error->code() != ErrorCode::kClosed && complaints.Allow()) {
            base::Log(LogLevel::kWarning, "waiting for a replica of {}: {}", base::Quote(stage),
                      error->what());
          }
        });
  }
}

std::size_t ReplicaSet::CountReady(const std::string& stage) const {
  return std::ranges::count_if(replicas_, [&](const auto& entry) {
    return entry.second.status.state() == pb::STATE_READY && entry.second.status.stage() == stage;
  });
}

const std::string* ReplicaSet::FirstUnreadyStage(const pipeline::PipelineSpec& pipeline,
                                                 Stages which) const {
  for (std::size_t i = 0; i < pipeline.stages.size(); ++i) {
    const bool counts = which == Stages::kAll || pipeline.intakes[i].always_runs;
    if (counts && CountReady(pipeline.stages[i]) == 0) return &pipeline.stages[i];
  }
  return nullptr;
}

ReplicaSet::Replica* ReplicaSet::Find(std::uint64_t instance) {
  const auto found = replicas_.find(instance);
  return found == replicas_.end() ? nullptr : &found->second;
}

std::vector<ReplicaSet::Replica*> ReplicaSet::Candidates(const std::string& stage) {
  const pb::State wanted = CountReady(stage) > 0 ? pb::STATE_READY : pb::STATE_DRAINING;
  const base::Time now = base::Clock::now();
  std::vector<Replica*> candidates;
  for (auto& [instance, replica] : replicas_) {
    if (replica.status.stage() != stage) continue;
    replica.suspect = now - replica.heard > kSuspectAfter || !service_.IsReachable(instance);
    if (replica.status.state() == wanted && !replica.dismissed) candidates.push_back(&replica);
  }
  return candidates;
}

ReplicaSet::Replica* ReplicaSet::Choose(const std::string& stage, const std::string& node,
                                        std::optional<std::uint64_t> session) {
  const std::vector<Replica*> candidates = Candidates(stage);
  if (candidates.empty()) return nullptr;
  const base::Time silent_since = base::Clock::now() - kSuspectAfter;
  Replica* const best = std::ranges::min(candidates, {}, [&](const Replica* replica) {
    // Rendezvous hashing: each session has its own order of the replicas.
    const std::string& address = replica->status.address();
    const std::uint64_t draw =
        session ? XXH3_64bits_withSeed(address.data(), address.size(), *session) : 0;
    const double busyness = replica->Busyness();
    return std::tuple(replica->suspect, replica->heard < silent_since, replica->status.blocked(),
                      draw, busyness >= 1, replica->status.node() != node, busyness,
                      replica->last_chosen);
  });
  best->last_chosen = ++choices_;
  return best;
}

}  // namespace tensorferry::gateway
