#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "gateway/discovery.h"
#include "pipeline/service.h"

namespace tensorferry::gateway {

namespace pb = pipeline::pb;

// The workers that a gateway knows of, and how busy each is. It is not thread-safe.
class ReplicaSet {
 public:
  ReplicaSet(const pipeline::Spec& spec, pipeline::Service& service)
      : spec_(spec), service_(service), discovery_(spec) {}

  void OnStatus(const Peer& sender, const pb::Status& status);
  void ForgetAllBut(const std::set<std::uint64_t>& live);
  // Probes the listed workers, and lets each draining worker exit once it is not `needed`.
  void Tick(const std::function<bool(std::uint64_t)>& needed);

  // The first stage with no ready replica, or null.
  const std::string* FirstUnreadyStage(const pipeline::PipelineSpec& pipeline) const;
  // Adds a hop to `route` for each stage, with its best replicas first. Every stage must be ready.
  void Choose(const pipeline::PipelineSpec& pipeline, pb::Route& route);
  // True a little before the endpoint counts a silent worker as lost, so that its requests fail
  // within peer_timeout.
  bool IsGivenUp(std::uint64_t instance) const;
  void AddLoad(std::uint64_t instance, int requests);

 private:
  struct Replica {
    pb::Party party;
    pb::Status status;
    base::Time heard;
    int load = 0;
    std::uint64_t last_chosen = 0;
    bool suspect = false;
    bool released = false;
  };

  void Probe();
  std::size_t CountReady(const std::string& stage) const;

  const pipeline::Spec& spec_;
  pipeline::Service& service_;
  Discovery discovery_;
  std::multimap<std::string, std::string> listed_;
  std::map<std::string, std::shared_ptr<std::atomic<bool>>> probing_;  // By address.
  std::map<std::uint64_t, Replica> replicas_;
  std::set<std::string> wrong_stage_;
  base::Time next_probe_;
  std::uint64_t choices_ = 0;
};

}  // namespace tensorferry::gateway
