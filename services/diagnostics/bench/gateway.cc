// A gateway and three `echo` stages beside a bare gRPC echo, and the gateway's memory under
// overload.

#include <fmt/core.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <future>

#include "base/text.h"
#include "cli/command.h"
#include "cli/stop.h"
#include "cli/system.h"
#include "diagnostics/bench/comparison.h"
#include "diagnostics/common/echo.h"
#include "diagnostics/common/helpers.h"
#include "diagnostics/common/subprocess.h"
#include "io/kernel_files.h"
#include "metrics/listener.h"

namespace tensorferry::diagnostics::bench {
namespace {

using Method = EchoClient::Method;

// The limits admit this many requests, of this size, and ten times as many clients call.
constexpr std::uint64_t kAdmitted = 4;
constexpr std::uint64_t kOverloadBytes = 32 * kMiB;
constexpr std::uint64_t kOverloadMessage = kOverloadBytes + kMiB;
constexpr std::uint64_t kClients = 10 * kAdmitted;
constexpr int kCallsEach = 4;

std::string RandomBytes(std::uint64_t count) {
  const TensorRef tensor = RandomTensors(1, {static_cast<std::int64_t>(count / 2)}, 1).at(0);
  return {static_cast<const char*>(tensor.data), count / 2 * 2};
}

std::string Scrape(std::uint16_t port) {
  const io::Fd socket =
      io::Fd::Open([] { return ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0); });
  const sockaddr_in address{
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  cli::Require(
      ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0,
      "reach the gateway's metrics");
  cli::WriteAll(socket, std::as_bytes(std::span(std::string_view("GET /metrics HTTP/1.0\r\n\r\n"))),
                "/metrics");
  std::string text;
  std::array<char, 4096> block{};
  for (ssize_t got = 0; (got = ::read(socket.get(), block.data(), block.size())) > 0;)
    text.append(block.data(), got);
  return text;
}

// Its heap, and what is in use of its arena and its spill files.
std::uint64_t MemoryOf(pid_t pid, std::uint16_t metrics_port) {
  const std::string metrics = Scrape(metrics_port);
  const auto gauge = [&](const std::string& name) {
    const std::size_t labels_end = metrics.find('}', metrics.find("\ntensorferry_" + name + "{"));
    return static_cast<std::uint64_t>(std::stod(metrics.substr(labels_end).substr(1)));
  };
  return io::Field(io::ReadText(fmt::format("/proc/{}/status", pid)), "RssAnon:").value() +
         gauge("arena_used_bytes") + gauge("spill_bytes");
}

Overload MeasureOverload(const std::string& name, Method method, const Config& config) {
  const std::uint16_t port = metrics::Listener::Bind({"127.0.0.1", 0}).address.port;
  EchoPipeline echo(config,
                    fmt::format("{{max_bytes: {}, max_message: {}}}", kAdmitted * kOverloadBytes,
                                kOverloadMessage),
                    fmt::format("127.0.0.1:{}", port));
  const std::string bytes = RandomBytes(kOverloadBytes);
  std::atomic<std::uint64_t> served{0};
  std::vector<std::future<void>> clients;
  const pid_t pid = echo.supervisor().gateway_pid();
  const std::uint64_t idle = MemoryOf(pid, port);
  while (clients.size() < kClients) {
    clients.push_back(std::async(std::launch::async, [&] {
      const EchoClient client(echo.supervisor().address());
      for (int call = 0; call < kCallsEach && !cli::StopRequested(); ++call) {
        try {
          client.Echo(method, bytes);
          ++served;
        } catch (const Exhausted&) {
          continue;
        }
      }
    }));
  }
  Overload result{.call = name,
                  .calls = kClients * kCallsEach,
                  .bound = kAdmitted * kOverloadBytes + 2 * kOverloadMessage};
  for (std::future<void>& client : clients) {
    while (client.wait_for(std::chrono::milliseconds(5)) == std::future_status::timeout) {
      result.peak = std::max(result.peak, std::max(MemoryOf(pid, port), idle) - idle);
    }
    client.get();
  }
  cli::ThrowIfStopRequested();
  result.served = served;
  return result;
}

int RunBareEcho(const cli::Invocation&) {
  const ControlSocket channel = ControlSocket::ToParent();
  const BareEcho server;
  channel.Write(server.port());
  int never = 0;
  return channel.TryRead(never) ? EXIT_FAILURE : EXIT_SUCCESS;
}

cli::Command BareEchoCommand() {
  return {.name = "bench-bare-echo", .kind = cli::Kind::kSubprocess, .run = RunBareEcho};
}

const cli::Registration kBareEchoRegistration(BareEchoCommand);

}  // namespace

Comparisons CompareGateway(std::uint64_t size, std::uint64_t rounds, const Config& config) {
  if (size > kGiB) throw cli::UsageError("--size takes up to 1GiB with --gateway");
  Comparisons results{"loopback, without TLS"};
  {
    const std::string bytes = RandomBytes(size);
    EchoPipeline echo(config, "{max_message: 2000MiB}");
    Subprocess server("bench-bare-echo", config);
    int port = 0;
    server.Read(port);
    const EchoClient bare(fmt::format("127.0.0.1:{}", port));
    const EchoClient piped(echo.supervisor().address());
    for (const Method method : {Method::kUnary, Method::kChunks}) {
      results.jobs.push_back(Comparison{
          method == Method::kUnary ? "ModelInfer" : "Infer, in chunks",
          size,
          {{"bare gRPC", [&] { return bare.Echo(method, bytes); }},
           {"gateway and 3 stages", [&] {
              return piped.Echo(method, bytes);
            }}}}.Measure(rounds));
    }
  }
  results.overloads = {MeasureOverload("ModelInfer", Method::kUnary, config),
                       MeasureOverload("ModelStreamInfer", Method::kOpenStream, config),
                       MeasureOverload("Infer", Method::kChunks, config)};
  return results;
}

}  // namespace tensorferry::diagnostics::bench
