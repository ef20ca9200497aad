#include "pipeline/service.h"

#include <fmt/core.h>
#include <sys/stat.h>

#include "base/log.h"
#include "base/text.h"
#include "endpoint/access.h"
#include "endpoint/core.h"
#include "io/kernel_files.h"
#include "io/run_dir.h"
#include "pipeline/ports.h"

namespace tensorferry::pipeline {
namespace {

internal::Engine& EngineOf(const Endpoint& endpoint) {
  return internal::Access::CoreOf(endpoint).engine();
}

std::string NodeOf(const Config& config) {
  struct stat status {};
  ::stat(io::RunDir(config).path().c_str(), &status);
  return fmt::format("{} {} {}", io::ReadText("/proc/sys/kernel/random/boot_id"), status.st_dev,
                     status.st_ino);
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

pb::Envelope About(const std::string& request) {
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
Service::Service(const std::string& name, const Config& config) {
  StartOnFreePort(config, [&](const Config& chosen) {
    config_ = chosen;
    if (chosen.metrics_listen.empty()) return;
    exporter_.emplace(
        chosen.metrics_listen,
        metrics::Probes{.ready = [this] { return ready_.load(); },
                        .more = [this, name] { return recorder_.Render(name, config_.group); }});
    config_.metrics_listen = exporter_->address();
  });
  endpoint_.emplace(name, config_);
  if (config_.on_full == OnFull::kWait) EngineOf(*endpoint_).KeepRoomForSends();
  node_ = NodeOf(config_);
  base::Log(
      LogLevel::kInfo, "{} is at {}{}", base::Quote(name), base::Printable(endpoint_->address()),
      exporter_ ? fmt::format(", with metrics at http://{}/metrics", exporter_->address()) : "");
}

const Peer& Service::self() const { return internal::Access::CoreOf(*endpoint_).self(); }

void Service::Serve(const std::function<void(pb::Envelope&, const Message&)>& handle,
                    const std::function<std::optional<Duration>()>& tick) {
  base::RateLimit complaints(std::chrono::seconds(1));
  for (base::Time due = base::Clock::now();;) {
    try {
      if (base::Clock::now() >= due) {
        due = base::Clock::now() + kBusyTick;
        const std::optional<Duration> pause = tick();
        if (!pause) return;
        due = base::Clock::now() + *pause;
      }
      const auto message = endpoint_->TryRecv({.timeout = due - base::Clock::now()});
      if (!message) continue;
      due = std::min(due, base::Clock::now() + kBusyTick);
      pb::Envelope envelope;
      if (!envelope.ParseFromString(message->meta()) ||
          envelope.body_case() == pb::Envelope::BODY_NOT_SET) {
        throw Corrupt(base::Quote(message->sender().name) +
                      " sent a message that is not of a pipeline");
      }
      handle(envelope, *message);
    } catch (const Closed&) {
      return;
    } catch (const std::exception& error) {
      // A gap fails its request where it is sent, or where the next serial arrives.
      if (complaints.Allow()) base::Log(LogLevel::kWarning, "{}", error.what());
    }
  }
}

void Service::Tell(const Target& to, const pb::Envelope& envelope, Done done) {
  if (!done) done = [](const std::optional<Error>&) {};
  try {
    endpoint_
        ->Send(to, {},
               {.meta = envelope.SerializeAsString(),
                .timeout = config_.peer_timeout,
                .blocking = false})
        .OnDone(done);
  } catch (const Error& error) {
    done(error);
  }
}

std::set<std::uint64_t> Service::LivePeers() {
  std::set<std::uint64_t> live;
  for (const PeerStatus& status : endpoint_->peers()) {
    if (status.up) live.insert(status.peer.instance);
  }
  return live;
}

Service::Reach Service::ReachOf(std::uint64_t instance) {
  internal::Engine& engine = EngineOf(*endpoint_);
  const internal::EventLoop::Section section(engine.reactor());
  if (engine.phase() == internal::Engine::Phase::kClosed) return Reach::kLost;
  if (engine.Usable(instance) != nullptr)
    return engine.switchboard().IsConnected(instance) ? Reach::kFine : Reach::kCutOff;
  std::erase_if(unanswered_, [&](const auto& entry) { return entry.second < section.now(); });
  const protocol::Session* session = engine.node().Find(instance);
  const bool is_lost = session != nullptr && session->state() == protocol::PeerState::kLost;
  return is_lost || unanswered_.contains(instance) ? Reach::kLost : Reach::kFine;
}

void Service::NoteUnanswered(std::uint64_t instance) {
  const internal::EventLoop::Section section(EngineOf(*endpoint_).reactor());
  unanswered_.emplace(instance, base::After(section.now(), config_.send_timeout));
}

bool Service::IsCancelled(const std::string& request) {
  internal::Engine& engine = EngineOf(*endpoint_);
  const internal::EventLoop::Section section(engine.reactor());
  return engine.node().Cancellation(request).has_value();
}

void Service::Close(Duration patience) {
  ready_ = false;
  try {
    endpoint_->Close(patience);
  } catch (const Error& error) {
    base::Log(LogLevel::kDebug, "at close: {}", error.what());
  }
}

}  // namespace tensorferry::pipeline
