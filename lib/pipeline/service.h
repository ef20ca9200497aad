#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "base/clock.h"
#include "base/mutex.h"
#include "metrics/exporter.h"
#include "metrics/recorder.h"
#include "tensorferry/endpoint.h"
#include "tensorferry/pipeline/v1/pipeline.pb.h"

namespace tensorferry::pipeline {

namespace pb = v1;

Peer ToPeer(const pb::Party& party);
pb::Party ToParty(const Peer& peer);
pb::Envelope EnvelopeFor(const std::string& request);

// "request 'r1' (traceparent 00-...)"
std::string DescribeRequest(const std::string& client_id, const std::string& traceparent);

// What a worker and a gateway share: an endpoint, metrics and readiness.
class Service {
 public:
  Service(const std::string& name, const Config& config);

  Endpoint& endpoint() { return *endpoint_; }
  const Peer& self() const;
  const Config& config() const { return config_; }
  metrics::Recorder& recorder() { return recorder_; }
  // Equal for services that share a run_dir.
  const std::string& node() const { return node_; }
  void SetReady(bool ready) { ready_ = ready; }

  // Gives each envelope that arrives to `handle`, and calls `tick` between them, until that returns
  // nothing. Otherwise it returns how soon it is next due; an envelope makes that kBusyTick at
  // most.
  static constexpr Duration kBusyTick = std::chrono::milliseconds(50);
  void Serve(const std::function<void(pb::Envelope&, const Message&)>& handle,
             const std::function<std::optional<Duration>()>& tick);

  // Sends an envelope alone, and never waits. `done` runs later, or at once.
  using Done = std::function<void(const std::optional<Error>&)>;
  void SendEnvelope(const Target& to, const pb::Envelope& envelope, Done done = nullptr);
  // The same for a failure, which must not overtake the outputs of its request.
  void SendFailure(const Target& to, const pb::Envelope& envelope);

  // The instances of the peers that are up.
  std::set<std::uint64_t> LivePeers();

  // Best first. A peer is cut off while it has no connection and is not yet lost, as just after its
  // process has died.
  enum class Reach : std::uint8_t { kFine, kCutOff, kLost };
  Reach ReachOf(std::uint64_t instance);
  // It then counts as lost for a while, or until it connects.
  void NoteUnanswered(std::uint64_t instance);

  // Whether the transport's cancel has come. Unlike an envelope, that waits for a peer to return.
  bool IsCancelled(const std::string& request);

  // Gives what has been sent a moment to arrive, and closes. No callback runs after this.
  void Close(Duration timeout);

 private:
  void SendNotice(const Target& to, const std::string& request, const pb::Envelope& envelope,
                  const Done& done);

  Config config_;
  metrics::Recorder recorder_;
  std::atomic<bool> ready_{false};
  std::string node_;
  base::Mutex mutex_;
  std::map<std::uint64_t, base::Time> unanswered_ TF_GUARDED_BY(mutex_);
  std::optional<metrics::Exporter> exporter_;
  std::optional<Endpoint> endpoint_;
};

}  // namespace tensorferry::pipeline
