#include "gateway/replica_set.h"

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
constexpr std::size_t kCandidates = 3;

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

}  // namespace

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
    replicas_[sender.instance].party = PartyFor(sender, status.address());
  }
  Replica& replica = replicas_.at(sender.instance);
  if (status.state() != replica.status.state() && status.state() != pb::STATE_LOADING) {
    base::Log(LogLevel::kInfo, "{} of stage {} is {}", base::Quote(sender.name),
              base::Quote(status.stage()),
              status.state() == pb::STATE_READY ? "ready" : "draining");
  }
  replica.status = status;
  replica.released = false;  // It is still running, so an earlier release may have been lost.
  replica.heard = base::Clock::now();
}

void ReplicaSet::ForgetAllBut(const std::set<std::uint64_t>& live) {
  std::erase_if(replicas_, [&](const auto& entry) {
    const auto& [instance, replica] = entry;
    if (live.contains(instance)) return false;
    base::Log(replica.status.state() == pb::STATE_DRAINING ? LogLevel::kInfo : LogLevel::kWarning,
              "{} of stage {} has gone", base::Quote(replica.party.name()),
              base::Quote(replica.status.stage()));
    return true;
  });
}

void ReplicaSet::Tick(const std::function<bool(std::uint64_t)>& needed) {
  for (auto& [instance, replica] : replicas_) {
    if (replica.status.state() != pb::STATE_DRAINING || replica.released || needed(instance))
      continue;
    pb::Envelope envelope;
    envelope.mutable_release();
    service_.SendEnvelope(pipeline::ToPeer(replica.party), envelope);
    replica.released = true;
  }
  if (base::Clock::now() >= next_probe_) Probe();
  for (const pipeline::StageSpec& stage : spec_.stages) {
    service_.recorder().Set(metrics::kGatewayReplicas, {stage.name},
                            static_cast<double>(CountReady(stage.name)));
  }
}

void ReplicaSet::Probe() {
  next_probe_ = base::Clock::now() + kProbeInterval;
  listed_ = discovery_.List();
  std::erase_if(probing_, [&](const auto& entry) { return !listed_.contains(entry.first); });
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

const std::string* ReplicaSet::FirstUnreadyStage(const pipeline::PipelineSpec& pipeline) const {
  const auto found = std::ranges::find_if(
      pipeline.stages, [&](const std::string& stage) { return CountReady(stage) == 0; });
  return found == pipeline.stages.end() ? nullptr : &*found;
}

void ReplicaSet::Choose(const pipeline::PipelineSpec& pipeline, pb::Route& route) {
  const base::Time now = base::Clock::now();
  std::string node = service_.node();
  const auto rank = [&](const Replica* replica) {
    const double busy = (replica->load + static_cast<double>(replica->status.other_requests())) /
                        std::max(replica->status.concurrency(), 1U);
    return std::tuple(replica->suspect, busy >= 1, replica->status.node() != node, busy,
                      replica->last_chosen);
  };
  for (const std::string& stage : pipeline.stages) {
    std::vector<Replica*> ready;
    for (auto& [instance, replica] : replicas_) {
      if (replica.status.state() == pb::STATE_READY && replica.status.stage() == stage)
        ready.push_back(&replica);
    }
    for (Replica* replica : ready) {
      replica->suspect =
          now - replica->heard > kSuspectAfter ||
          service_.ReachOf(replica->party.instance()) != pipeline::Service::Reach::kFine;
    }
    std::ranges::sort(ready, {}, rank);
    ready.resize(std::min(ready.size(), kCandidates));
    pb::Hop& hop = *route.add_hops();
    hop.set_stage(stage);
    for (const Replica* replica : ready) *hop.add_replicas() = replica->party;
    ready.at(0)->last_chosen = ++choices_;
    node = ready[0]->status.node();
  }
}

bool ReplicaSet::IsGivenUp(std::uint64_t instance) const {
  const auto found = replicas_.find(instance);
  const Duration timeout = std::max(service_.config().peer_timeout / 10 * 9, kSuspectAfter);
  return found != replicas_.end() && base::Clock::now() - found->second.heard > timeout &&
         service_.ReachOf(instance) != pipeline::Service::Reach::kFine;
}

void ReplicaSet::AddLoad(std::uint64_t instance, int requests) {
  if (const auto found = replicas_.find(instance); found != replicas_.end())
    found->second.load = std::max(found->second.load + requests, 0);
}

}  // namespace tensorferry::gateway
