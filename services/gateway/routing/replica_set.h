#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "gateway/routing/discovery.h"
#include "pipeline/service.h"

namespace tensorferry::gateway {

namespace pb = pipeline::pb;

// The workers that a gateway knows of, and how busy each is. It is not thread-safe.
class ReplicaSet {
 public:
  struct Replica {
    std::uint64_t instance() const { return party.instance(); }
    // The requests and calls that have or want a thread, for each thread.
    double Busyness() const;
    // Whether a new request would start at once. A stage whose requests mostly wait for their input
    // has more of them than threads, and only its worker knows that a thread is free.
    bool IsFree() const;

    pb::Party party;
    pb::Status status;
    base::Time heard;
    int load = 0;  // Our requests that it has yet to finish.
    std::uint64_t last_chosen = 0;
    bool suspect = false;    // As of the last call of Candidates.
    bool dismissed = false;  // It has been told that it may exit.
    bool was_full = false;   // It has given a leave back, since its last status or claim.
    bool has_dropped_all = false;
    bool release_is_due = true;
  };

  enum class Stages : std::uint8_t { kAll, kNeverSkipped };

  ReplicaSet(const pipeline::Spec& spec, pipeline::Service& service);

  void OnStatus(const Peer& sender, const pb::Status& status);
  // Forgets the workers that are not `live`, and returns them. A silent one goes a little before
  // the endpoint counts it as lost, so that its requests fail within peer_timeout.
  std::vector<pb::Party> ForgetLost(const std::set<std::uint64_t>& live);
  // Probes the listed workers, and lets each draining worker exit once it is not `needed`.
  void Tick(const std::function<bool(const Replica&)>& needed);

  // Null if it is unknown.
  Replica* Find(std::uint64_t instance);
  std::size_t CountReady(const std::string& stage) const;
  // The first stage with no ready replica, or null.
  const std::string* FirstUnreadyStage(const pipeline::PipelineSpec& pipeline,
                                       Stages which = Stages::kNeverSkipped) const;
  // The stage's ready replicas. With none, those that are draining and have not been dismissed.
  std::vector<Replica*> Candidates(const std::string& stage);
  // The best of them for a request that comes from `node`, or null. A session's is the same at
  // every gateway, however busy it is.
  Replica* Choose(const std::string& stage, const std::string& node,
                  std::optional<std::uint64_t> session = {});

 private:
  void Probe();
  void Admit(const Peer& sender, const pb::Status& status);

  const pipeline::Spec& spec_;
  pipeline::Service& service_;
  Discovery discovery_;
  std::map<std::string, std::uint64_t> definitions_;  // By stage.
  std::multimap<std::string, std::string> listed_;
  std::map<std::string, std::shared_ptr<std::atomic<bool>>> probing_;  // By address.
  std::map<std::string, std::uint64_t> last_instances_;                // By address.
  std::map<std::uint64_t, Replica> replicas_;
  std::set<std::string> wrong_stage_;
  base::Time next_probe_;
  std::uint64_t choices_ = 0;
};

}  // namespace tensorferry::gateway
