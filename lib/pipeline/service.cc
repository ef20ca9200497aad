#include "pipeline/service.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <sstream>

#include "base/log.h"
#include "base/text.h"
#include "endpoint/service_access.h"
#include "io/kernel_files.h"
#include "io/run_dir.h"
#include "metrics/families.h"
#include "pipeline/ports.h"

namespace tensorferry::pipeline {
namespace {

constexpr int kLongestBurst = 256;

std::string NodeOf(const Config& config) {
  struct stat status {};
  ::stat(io::RunDir(config).path().c_str(), &status);
  return fmt::format("{} {} {}", io::ReadText("/proc/sys/kernel/random/boot_id"), status.st_dev,
                     status.st_ino);
}

void OpenEnvelope(const Message& message,
                  const std::function<void(pb::Envelope&, const Message&)>& handle) {
  pb::Envelope envelope;
  if (!envelope.ParseFromString(message.meta()) ||
      envelope.body_case() == pb::Envelope::BODY_NOT_SET) {
    throw Corrupt(base::Quote(message.sender().name) + " sent a message that is not of a pipeline");
  }
  if (envelope.has_data()) envelope.set_request(message.request_id());
  handle(envelope, message);
}

}  // namespace

Peer ToPeer(const pb::Party& party) {
  return {.name = party.name(), .address = party.address(), .instance = party.instance()};
}

pb::Party ToParty(const Peer& peer) {
  pb::Party party;
  party.set_name(peer.name);
  party.set_address(peer.address);
  party.set_instance(peer.instance);
  return party;
}

pb::Envelope EnvelopeFor(const std::string& request) {
  pb::Envelope envelope;
  envelope.set_request(request);
  return envelope;
}

std::string DescribeRequest(const std::string& client_id, const std::string& traceparent) {
  if (traceparent.empty()) return "request " + base::Quote(client_id);
  return fmt::format("request {} (traceparent {})", base::Quote(client_id),
                     base::Printable(traceparent));
}

// The service joins the metrics server first, so that the endpoint alone never makes it ready.
Service::Service(const std::string& name, const Config& config, Duration longest_time)
    : recorder_(longest_time) {
  StartOnFreePort(config, [&](const Config& chosen) {
    config_ = chosen;
    if (chosen.metrics_listen.empty()) return;
    exporter_.emplace(chosen.metrics_listen,
                      metrics::Probes{.healthy = [this] { return healthy_.load(); },
                                      .ready = [this] { return ready_.load(); },
                                      .more = [this, name] { return RenderMetrics(name); }});
    config_.metrics_listen = exporter_->address();
  });
  endpoint_.emplace(name, config_);
  if (config_.on_full == OnFull::kWait) internal::KeepRoomForSends(*endpoint_);
  node_ = NodeOf(config_);
  base::Log(
      LogLevel::kInfo, "{} is at {}{}", base::Quote(name), base::Printable(endpoint_->address()),
      exporter_ ? fmt::format(", with metrics at http://{}/metrics", exporter_->address()) : "");
}

const Peer& Service::self() const { return internal::SelfOf(*endpoint_); }

std::string Service::RenderMetrics(const std::string& name) {
  double mapped_pages = 0;
  double resident_pages = 0;
  std::istringstream(io::ReadText("/proc/self/statm")) >> mapped_pages >> resident_pages;
  recorder_.Set(metrics::kResidentBytes, {}, resident_pages * ::getpagesize());
  return recorder_.Render(name, config_.group);
}

void Service::Serve(const std::function<void(pb::Envelope&, const Message&)>& handle,
                    const std::function<void(const std::string&, const Failure&)>& on_damage,
                    const std::function<std::optional<Duration>()>& tick,
                    const std::function<void()>& after_burst) {
  base::RateLimit complaints(std::chrono::seconds(1));
  for (base::Time due = base::Clock::now();;) {
    std::optional<std::string> damaged;
    try {
      if (base::Clock::now() >= due) {
        due = base::Clock::now() + kBusyTick;
        const std::optional<Duration> pause = tick();
        if (!pause) return;
        due = base::Clock::now() + *pause;
      }
      after_burst();
      auto message = internal::TryRecv(*endpoint_, due - base::Clock::now(), damaged);
      if (message) due = std::min(due, base::Clock::now() + kBusyTick);
      for (int count = 1; message; ++count) {
        OpenEnvelope(*message, handle);
        message = count < kLongestBurst ? internal::TryRecv(*endpoint_, {}, damaged) : std::nullopt;
      }
    } catch (const Closed&) {
      return;
    } catch (const std::exception& error) {
      // A gap fails its request where it is sent, or where the next serial arrives.
      if (complaints.Allow()) base::Log(LogLevel::kWarning, "{}", error.what());
      if (!damaged) continue;
      if (!damaged->empty()) on_damage(*damaged, Failure::Of(error));
      // Nobody can tell what a damaged notice said, so every peer counts as having been lost.
      if (damaged->empty())
        std::ranges::for_each(peers_, [](auto& peer) { peer.second.up_since = 0; });
    }
  }
}

void Service::SendEnvelope(const Target& to, const pb::Envelope& envelope, const Done& done) {
  SendNotice(to, "", envelope, done);
}

void Service::SendFailure(const Target& to, const pb::Envelope& envelope) {
  SendNotice(to, envelope.request(), envelope,
             [this, to, envelope](const std::optional<Error>& error) {
               // The outputs of a cancelled request are dropped, but the cause must still arrive.
               if (error && error->code() == ErrorCode::kCancelled) SendEnvelope(to, envelope);
             });
}

void Service::SendNotice(const Target& to, const std::string& request, const pb::Envelope& envelope,
                         const Done& done) {
  try {
    // A notice that nobody watches may fail only with its peer, whose loss both sides act on.
    const Delivery delivery =
        internal::SendWithoutGap(*endpoint_, to, {}, request, envelope.SerializeAsString(),
                                 done ? config_.peer_timeout : config_.ttl);
    if (done) delivery.OnDone(done);
  } catch (const Error& error) {
    if (done) done(error);
  }
}

Service::Liveness Service::CheckPeers() {
  auto earlier = std::exchange(peers_, {});
  Liveness result;
  for (const auto& [instance, since] : internal::UpPeers(*endpoint_)) {
    const auto known = earlier.extract(instance);
    const bool is_steady = known && known.mapped().up_since == since;
    peers_[instance] = {since, is_steady ? known.mapped().epoch : ++epochs_};
    if (is_steady || !known) result.live.insert(instance);
  }
  result.any_lost = !earlier.empty() || result.live.size() != peers_.size();
  return result;
}

std::uint64_t Service::EpochOf(std::uint64_t instance) const {
  const auto found = peers_.find(instance);
  return found == peers_.end() ? 0 : found->second.epoch;
}

bool Service::IsReachable(std::uint64_t instance) {
  using internal::Reachability;
  const Reachability reachability = internal::ReachabilityOf(*endpoint_, instance);
  return reachability == Reachability::kConnected;
}

bool Service::IsCancelled(const std::string& request) {
  return internal::IsCancelled(*endpoint_, request);
}

void Service::Close(Duration timeout) {
  ready_ = false;
  try {
    endpoint_->Close(timeout);
  } catch (const Error& error) {
    base::Log(LogLevel::kDebug, "at close: {}", error.what());
  }
}

}  // namespace tensorferry::pipeline
