#include "channel/tcp/connector.h"

#include <fmt/core.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "base/thread.h"
#include "io/descriptor_limit.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::channel::tcp {
namespace {

// ZeroMQ aborts the process if it cannot accept a local peer, so these are left for it.
constexpr std::size_t kSpareDescriptors = 16;
constexpr Duration kAcceptRetry = std::chrono::milliseconds(100);
constexpr int kMaxAcceptsAtOnce = 64;
constexpr int kSecondsToGreet = 10;

// A stream keeps a core busy at each end, and most cores belong to the model. With only one
// stream, each end would idle whenever the other lacks a core.
std::size_t DefaultStreams(bool tls) {
  return std::clamp<std::size_t>(base::UsableCores() / (tls ? 2 : 4), 2, tls ? 8 : 4);
}

}  // namespace

Connector::Connector(const Resources& resources, std::function<Link*(const Secrets::Token&)> find)
    : host_(resources.host),
      contact_with_(resources.contact_with),
      find_(std::move(find)),
      tls_(resources.presence.keys().has_value()),
      streams_(resources.config.tcp_streams.value_or(DefaultStreams(tls_))) {
  if (tls_) PrepareTls();
  const std::vector<std::string>& allowed = resources.config.channels;
  if (allowed.empty() || std::ranges::count(allowed, kName) != 0)
    listener_ = transport::ListenForPayloads(resources.config);
  if (!listener_.socket) return;
  // The kernel then hands over a connection only with its first bytes, so a stranger who says
  // nothing costs us nothing.
  ::setsockopt(listener_.socket.get(), IPPROTO_TCP, TCP_DEFER_ACCEPT, &kSecondsToGreet,
               sizeof kSecondsToGreet);
  watch_.emplace(resources.poller, listener_.socket.get(), false, [this] { Accept(); });
}

std::string Connector::Advertise() const {
  pb::TcpAdvertisement own;
  own.set_host(listener_.advertised.host);
  own.set_port(listener_.advertised.port.value_or(0));
  own.set_streams(streams_);
  return own.SerializeAsString();
}

std::optional<Connector::Way> Connector::WayTo(PeerId peer,
                                               const std::string& advertisement) const {
  pb::TcpAdvertisement theirs;
  if (!theirs.ParseFromString(advertisement) || theirs.port() > UINT16_MAX) return std::nullopt;
  Way way{.streams = std::clamp<std::size_t>(theirs.streams(), 1, streams_)};
  const transport::TcpContact contact = contact_with_(peer);
  if (!contact.dialled_host.empty() && theirs.port() != 0) {
    way.dial = {.host = theirs.host().empty() ? contact.dialled_host : theirs.host(),
                .port = theirs.port()};
  }
  if (!way.dial && !(contact.has_dialled_us && listener_.socket)) return std::nullopt;
  return way;
}

void Connector::CheckRoomFor(Link& link) try {
  io::RequireDescriptors(link.missing_streams() + kSpareDescriptors, "open a TCP connection");
} catch (const Exhausted& error) {
  link.Close(error.what());
}

void Connector::Dial(const transport::Address& address, Link& link) {
  const sockaddr_storage place = transport::NumericAddress(address);
  for (std::size_t left = link.missing_streams(); left > 0; --left) {
    io::Fd socket = io::Fd::Open(
        [&] { return ::socket(place.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
    const auto* const to = reinterpret_cast<const sockaddr*>(&place);
    if (!socket || (::connect(socket.get(), to, sizeof place) != 0 && errno != EINPROGRESS))
      return link.Close(base::FormatErrno(errno));
    link.Add(std::move(socket), true);
  }
}

void Connector::RetryAccept() {
  if (std::exchange(lacked_descriptors_, false)) Accept();
}

void Connector::Accept() {
  for (int count = 0; count < kMaxAcceptsAtOnce; ++count) {
    io::Fd socket;
    if (io::FreeDescriptors(kSpareDescriptors) >= kSpareDescriptors) {
      socket = io::Fd::Open([&] {
        return ::accept4(listener_.socket.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
      });
      if (!socket && errno == EAGAIN) return;
    }
    if (!socket) {
      lacked_descriptors_ = true;
      return host_.TickBy(host_.now() + kAcceptRetry);
    }
    Secrets::Token greeting;
    if (::recv(socket.get(), greeting.data(), greeting.size(), 0) != std::ssize(greeting)) continue;
    if (Link* link = find_(greeting)) link->Add(std::move(socket), false);
  }
  watch_->MarkReady();
}

}  // namespace tensorferry::channel::tcp
