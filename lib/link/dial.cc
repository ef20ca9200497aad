#include "link/dial.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/text.h"
#include "base/thread.h"
#include "link/sockets.h"

namespace tensorferry::link {
namespace {

constexpr Duration kFirstAttempt = std::chrono::milliseconds(500);
constexpr Duration kLookupCheck = std::chrono::milliseconds(5);

}  // namespace

// DNS can block for seconds. ZeroMQ would do that on the thread that carries every peer's traffic.
struct Dial::Lookup {
  std::vector<std::string> hosts;
  std::atomic<bool> done{false};
};

Dial::Dial(Address address, ZmqContext& context, const base::RunDir& run_dir, Duration peer_timeout,
           std::function<void(Dial&, Lane&)> on_ready)
    : address_(std::move(address)),
      context_(context),
      run_dir_(run_dir),
      longest_attempt_(
          std::clamp<Duration>(peer_timeout / 4, kFirstAttempt, std::chrono::seconds(10))),
      on_ready_(std::move(on_ready)) {
  lanes_[1].bulk = true;
  if (address_.key.empty()) return;
  const auto key = KeyFromHex(address_.key);
  if (!context.keys() || !key || !context.keys()->Allows(*key)) {
    throw InvalidArgument(fmt::format("{} uses CURVE, {}", base::Quote(address_.ToString()),
                                      context.keys()
                                          ? "but its key is not in curve.allow"
                                          : "so set curve.key and curve.allow here too"));
  }
}

void Dial::Restart(base::Time now) {
  for (Lane& lane : lanes_) {
    lane.socket.reset();
    lane.greeted = false;
  }
  attempt_ends_ = now + longest_attempt_;
  if (address_.is_local()) return KnockAndOpen(now);
  if (const auto hosts = Resolve(address_.host, true); !hosts.empty()) return Open(hosts, now);
  try {
    auto lookup = std::make_shared<Lookup>();
    base::StartThread("tf-lookup", [lookup, host = address_.host] {
      lookup->hosts = Resolve(host, false);
      lookup->done = true;
    }).detach();
    lookup_ = std::move(lookup);
  } catch (const Exhausted& error) {
    trouble_ = error.what();
  }
}

base::Time Dial::Advance(base::Time now) {
  if (lookup_ && !lookup_->done) return now + kLookupCheck;
  if (const auto lookup = std::exchange(lookup_, nullptr)) Open(lookup->hosts, now);
  return attempt_ends_;
}

void Dial::KnockAndOpen(base::Time now) {
  knock_.reset();
  base::Fd door = ConnectUnix(run_dir_, DoorFile(NameStem(address_.group, address_.name)));
  // With nobody there, ZeroMQ waits for an endpoint that has just started.
  if (!door) return Open({""}, now);
  attempt_ends_ = now + kFirstAttempt;
  try {
    knock_.emplace(std::move(door), context_.poller(), [this] {
      knock_.reset();
      Open({""}, base::Clock::now());
    });
  } catch (const Exhausted& error) {
    trouble_ = error.what();
  }
}

void Dial::Open(const std::vector<std::string>& hosts, base::Time now) {
  std::vector<std::optional<Key>> keys = {KeyFromHex(address_.key)};
  if (const auto& ours = context_.keys(); ours && !keys[0] && !address_.is_local()) {
    keys.assign(ours->allowed.begin(), ours->allowed.end());
  }
  const std::size_t rounds = failures_++ / std::max<std::size_t>(hosts.size() * keys.size(), 1);
  attempt_ends_ = now + std::min<Duration>(kFirstAttempt * (1 + rounds), longest_attempt_);
  if (hosts.empty()) {
    trouble_ = "its host name does not resolve";
    return;
  }
  const std::size_t candidate = candidate_++;
  const std::string endpoint =
      address_.is_local()
          ? "ipc://" + run_dir_.SocketPath(ZmqSocketFile(NameStem(address_.group, address_.name)))
          : Address{.host = hosts[candidate % hosts.size()], .port = address_.port}.ToString();
  try {
    for (Lane& lane : lanes_) {
      if (lane.bulk && address_.is_local()) continue;
      lane.socket.emplace(context_, endpoint, keys[candidate / hosts.size() % keys.size()],
                          [this, &lane] { on_ready_(*this, lane); });
    }
  } catch (const Exhausted& error) {
    trouble_ = error.what();
  }
}

void Dial::OnAnswered(protocol::PeerId peer, base::Time now) {
  answered_at_ = now;
  last_peer_ = peer;
  trouble_.clear();
  if (std::exchange(failures_, 0) != 0) --candidate_;  // What worked is tried first next time.
}

void Dial::OnBroken(base::Time now) {
  if (failures_ == 0) attempt_ends_ = now + kFirstAttempt;
}

}  // namespace tensorferry::link
