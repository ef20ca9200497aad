#include "transport/zmq/dialer.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/text.h"
#include "base/thread.h"
#include "transport/sockets.h"

namespace tensorferry::transport {
namespace {

constexpr Duration kFirstAttempt = std::chrono::milliseconds(500);
constexpr Duration kLookupCheck = std::chrono::milliseconds(5);

// Between looks for a local endpoint that is not there yet.
constexpr Duration kFirstGateInterval = std::chrono::milliseconds(5);
constexpr Duration kLongestGateInterval = std::chrono::milliseconds(100);

std::string HostTrouble(const Address& address, std::string_view what) {
  return fmt::format(
      "its host name {} {} on this node. If the peer gave that name, set `advertise` there to an "
      "address that this node can reach",
      base::Quote(address.host), what);
}

}  // namespace

// DNS can block for seconds. ZeroMQ would do that on the thread that carries every peer's traffic.
struct Dialer::Lookup {
  std::vector<std::string> hosts;
  std::atomic<bool> done{false};
};

Dialer::Dialer(Address address, ZmqContext& context, const io::RunDir& run_dir,
               Duration peer_timeout, std::function<void(Dialer&, Socket&)> on_ready,
               std::function<void()> on_attempt_over)
    : address_(std::move(address)),
      context_(context),
      run_dir_(run_dir),
      longest_attempt_(
          std::clamp<Duration>(peer_timeout / 4, kFirstAttempt, std::chrono::seconds(10))),
      on_ready_(std::move(on_ready)),
      on_attempt_over_(std::move(on_attempt_over)),
      gate_interval_(kFirstGateInterval) {
  sockets_[1].bulk = true;
  if (address_.key.empty()) return;
  const auto key = KeyFromHex(address_.key);
  if (!context.keys() || !key || !context.keys()->Allows(*key)) {
    throw InvalidArgument(fmt::format("{} uses CURVE, {}", base::Quote(address_.ToString()),
                                      context.keys()
                                          ? "but its key is not in curve.allow"
                                          : "so set curve.key and curve.allow here too"));
  }
}

void Dialer::Restart(base::Time now) {
  for (Socket& dialed : sockets_) {
    dialed.socket.reset();
    dialed.greeted = false;
  }
  attempt_ends_ = now + longest_attempt_;
  if (address_.is_local()) return AskGateAndOpen(now);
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

base::Time Dialer::Advance(base::Time now) {
  if (lookup_ && !lookup_->done) return now + kLookupCheck;
  if (const auto lookup = std::exchange(lookup_, nullptr)) Open(lookup->hosts, now);
  return attempt_ends_;
}

void Dialer::AskGateAndOpen(base::Time now) try {
  connect_request_.reset();
  attempt_ends_ = now + kFirstAttempt;
  RequireDescriptorsToDial();
  if (std::exchange(lacked_descriptors_, false)) trouble_.clear();
  io::Fd gate = ConnectUnix(run_dir_, GateFile(NameStem(address_.group, address_.name)));
  if (!gate || !IsOwnUser(gate)) {
    attempt_ends_ = now + gate_interval_;
    gate_interval_ = std::min(2 * gate_interval_, kLongestGateInterval);
    return;
  }
  connect_request_.emplace(std::move(gate), context_.poller(), [this](bool admitted) {
    if (admitted) return Open({""}, base::Clock::now());
    attempt_ends_ = base::Clock::now() + gate_interval_;
    on_attempt_over_();
  });
} catch (const Exhausted& error) {
  trouble_ = error.what();
  lacked_descriptors_ = true;
}

void Dialer::Open(const std::vector<std::string>& hosts, base::Time now) {
  std::vector<std::optional<Key>> keys = {KeyFromHex(address_.key)};
  if (const auto& ours = context_.keys(); ours && !keys[0] && !address_.is_local()) {
    keys.assign(ours->allowed.begin(), ours->allowed.end());
  }
  const std::size_t rounds = failures_++ / std::max<std::size_t>(hosts.size() * keys.size(), 1);
  attempt_ends_ = now + std::min<Duration>(kFirstAttempt * (1 + rounds), longest_attempt_);
  if (hosts.empty()) {
    trouble_ = HostTrouble(address_, "does not resolve");
    return;
  }
  if (trouble_ == HostTrouble(address_, "does not resolve")) trouble_.clear();
  const std::size_t candidate = candidate_++;
  host_ = hosts[candidate % hosts.size()];
  const std::string endpoint =
      address_.is_local()
          ? "ipc://" + run_dir_.SocketPath(ZmqSocketFile(NameStem(address_.group, address_.name)))
          : Address{.host = host_, .port = address_.port}.ToString();
  try {
    if (!address_.is_local()) RequireDescriptorsToDial();
    for (Socket& dialed : sockets_) {
      if (dialed.bulk && address_.is_local()) continue;
      // The last frames on the control connection say why it ended.
      dialed.socket.emplace(context_, endpoint, keys[candidate / hosts.size() % keys.size()],
                            /*keeps_unread=*/!dialed.bulk,
                            [this, &dialed] { on_ready_(*this, dialed); });
    }
  } catch (const Exhausted& error) {
    trouble_ = error.what();
  }
}

void Dialer::OnAnswered(protocol::PeerId peer, base::Time now) {
  answered_at_ = now;
  last_peer_ = peer;
  connect_request_.reset();
  gate_interval_ = kFirstGateInterval;
  trouble_.clear();
  if (std::exchange(failures_, 0) != 0) --candidate_;  // What worked is tried first next time.
}

void Dialer::OnBroken(base::Time now) {
  if (address_.is_local()) {
    attempt_ends_ = now + gate_interval_;
  } else if (failures_ == 0) {
    attempt_ends_ = now + kFirstAttempt;
  }
}

std::string Dialer::trouble() const {
  return trouble_.empty() && lookup_ ? HostTrouble(address_, "has not resolved yet") : trouble_;
}

}  // namespace tensorferry::transport
