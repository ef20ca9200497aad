#include <fcntl.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include "channel/tcp/stream.h"
#include "cli/stop.h"
#include "cli/system.h"
#include "diagnostics/bench/contender.h"
#include "metrics/listener.h"

namespace tensorferry::diagnostics::bench {
namespace {

io::Fd ConnectOverLoopback(const Side& side) {
  if (side.leads) {
    const metrics::Listener listener = metrics::Listener::Bind({"127.0.0.1", 0});
    side.other.Write(listener.address.port);
    side.other.Await();
    return io::Fd::Open(
        [&] { return ::accept4(listener.socket.get(), nullptr, nullptr, SOCK_CLOEXEC); });
  }
  std::uint16_t port = 0;
  side.other.Read(port);
  io::Fd socket = io::Fd::Open([] { return ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0); });
  const sockaddr_in address{
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  cli::Require(
      ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0,
      "connect over loopback");
  side.other.Write("connected");
  return socket;
}

// The floor for TCP: one write from the source, and one read into memory that is reused.
class ViaSocket final : public Contender {
 public:
  ViaSocket(const Side& side, const Workload& workload)
      : socket_(ConnectOverLoopback(side)), received_(side.leads ? 0 : workload.bytes()) {}

  std::optional<base::Time> Send(const Payload& payload) override {
    cli::WriteAll(socket_, formats::BytesOf(payload.tensors()[0]), "a socket");
    return std::nullopt;
  }

  void Receive() override {
    for (std::size_t done = 0; done < received_.size();) {
      const ssize_t got =
          ::recv(socket_.get(), received_.data() + done, received_.size() - done, 0);
      if (got <= 0) throw PeerLost("the other process has ended");
      done += got;
    }
  }

  std::vector<formats::Bytes> Received() const override { return {received_}; }

 private:
  io::Fd socket_;
  std::vector<std::byte> received_;
};

// The floor with keys: the same through one connection of OpenSSL, set up as the channel's are.
class ViaTls final : public Contender {
 public:
  ViaTls(const Side& side, const Workload& workload)
      : stream_(ConnectOverLoopback(side), !side.leads),
        received_(side.leads ? 0 : workload.bytes()) {
    channel::tcp::PrepareTls();
    if (channel::tcp::Secrets::Token greeting; side.leads) stream_.Read(greeting);
    stream_.Handshake(secrets_, true, kWaitTimeout);
  }

  std::optional<base::Time> Send(const Payload& payload) override {
    stream_.Write(formats::BytesOf(payload.tensors()[0]));
    return std::nullopt;
  }

  void Receive() override { stream_.Read(received_); }
  std::vector<formats::Bytes> Received() const override { return {received_}; }

 private:
  const channel::tcp::Secrets secrets_{};  // All zeros: the data are random, and stay on loopback.
  channel::tcp::Stream stream_;
  std::vector<std::byte> received_;
};

}  // namespace

std::unique_ptr<Contender> MakeSocket(const Side& side, const Workload& workload) {
  if (workload.pattern == Pattern::kOverTls) return std::make_unique<ViaTls>(side, workload);
  return std::make_unique<ViaSocket>(side, workload);
}

}  // namespace tensorferry::diagnostics::bench
