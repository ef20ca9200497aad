#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "base/clock.h"
#include "metrics/exporter.h"
#include "metrics/recorder.h"
#include "pipeline/status.h"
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
  // Its histograms reach up to `longest_time`.
  Service(const std::string& name, const Config& config, Duration longest_time);

  Endpoint& endpoint() { return *endpoint_; }
  const Peer& self() const;
  const Config& config() const { return config_; }
  metrics::Recorder& recorder() { return recorder_; }
  // Equal for services that share a run_dir.
  const std::string& node() const { return node_; }
  void SetReady(bool ready) { ready_ = ready; }
  void SetHealthy(bool healthy) { healthy_ = healthy; }

  // Gives each envelope that arrives to `handle`, and calls `tick` between them, until that returns
  // nothing. Otherwise it returns how soon it is next due; an envelope makes that kBusyTick at
  // most. `after_burst` runs once the envelopes that arrived together have been handled.
  static constexpr Duration kBusyTick = std::chrono::milliseconds(50);
  void Serve(
      const std::function<void(pb::Envelope&, const Message&)>& handle,
      const std::function<void(const std::string& request, const Failure&)>& on_damage,
      const std::function<std::optional<Duration>()>& tick,
      const std::function<void()>& after_burst = [] {});

  // Sends an envelope alone, and never waits. `done` runs later, or at once.
  using Done = std::function<void(const std::optional<Error>&)>;
  void SendEnvelope(const Target& to, const pb::Envelope& envelope, const Done& done = nullptr);
  // The same for a failure, which must not overtake the outputs of its request.
  void SendFailure(const Target& to, const pb::Envelope& envelope);

  // For the tick. A peer that has been lost since the last call is not live even if it has
  // returned, since envelopes may have been lost with it.
  struct Liveness {
    std::set<std::uint64_t> live;
    bool any_lost = false;
  };
  Liveness CheckPeers();
  // As of that call. It is new whenever the peer has not been live, and 0 if the peer is not up.
  std::uint64_t EpochOf(std::uint64_t instance) const;

  // False as soon as a peer's connection has closed, which is before it counts as lost.
  bool IsReachable(std::uint64_t instance);

  // Whether the transport's cancel has come. Unlike an envelope, that waits for a peer to return.
  bool IsCancelled(const std::string& request);

  // Gives what has been sent a moment to arrive, and closes. No callback runs after this.
  void Close(Duration timeout);

 private:
  void SendNotice(const Target& to, const std::string& request, const pb::Envelope& envelope,
                  const Done& done);
  std::string RenderMetrics(const std::string& name);

  Config config_;
  metrics::Recorder recorder_;
  std::atomic<bool> ready_{false};
  std::atomic<bool> healthy_{true};
  std::string node_;
  struct KnownPeer {
    std::uint64_t up_since = 0;
    std::uint64_t epoch = 0;
  };
  std::map<std::uint64_t, KnownPeer> peers_;
  std::uint64_t epochs_ = 0;
  std::optional<metrics::Exporter> exporter_;
  std::optional<Endpoint> endpoint_;
};

}  // namespace tensorferry::pipeline
