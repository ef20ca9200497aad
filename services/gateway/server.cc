#include "gateway/server.h"

#include <fmt/core.h>
#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>
#include <malloc.h>
#include <sys/resource.h>

#include <climits>
#include <future>
#include <thread>

#include "base/log.h"
#include "base/text.h"
#include "gateway/http/http_server.h"
#include "gateway/rpc/credentials.h"
#include "gateway/rpc/goaway.h"
#include "gateway/rpc/listener.h"
#include "gateway/rpc/services.h"
#include "grpc/health/v1/health.pb.h"
#include "transport/address.h"

namespace tensorferry::gateway {
namespace {

constexpr Duration kSweepInterval = std::chrono::milliseconds(200);
constexpr Duration kQuickSweep = std::chrono::milliseconds(20);
constexpr Duration kFinalStatusTimeout = std::chrono::seconds(1);
constexpr Duration kTimeForLastCalls = std::chrono::seconds(1);
// Only reflection uses them.
constexpr int kMostBlockingThreads = 8;
constexpr int kWindowBytes = 512 * 1024;

transport::Address ParseListen(std::string_view key, const std::string& text) {
  try {
    transport::Address address = transport::Address::ParseTcp("tcp://" + text);
    if (address.port && address.key.empty()) return address;
  } catch (const InvalidArgument&) {
    // That error's text mentions tcp://, which the user did not write.
  }
  throw ConfigError(fmt::format("gateway.{}: expected HOST:PORT, such as 127.0.0.1:8001, not {}",
                                key, base::Quote(text)));
}

// Where one protocol is served, and with what TLS.
struct Port {
  Port(const pipeline::GatewaySpec& spec, std::string_view protocol, std::string_view key,
       const std::string& text)
      : address(ParseListen(key, text)),
        tls(TlsFor(spec, address.host, fmt::format("{} at {}", protocol, base::Quote(text)))) {}

  // HOST:PORT, once it listens.
  std::string Show(const Listener& listener) const {
    transport::Address bound = address;
    bound.port = listener.port();
    return bound.ToString().substr(std::string_view("tcp://").size());
  }

  transport::Address address;
  std::optional<TlsFiles> tls;
};

Port GrpcPort(const pipeline::GatewaySpec& spec) {
  return {spec, "gRPC", "grpc_listen", spec.grpc_listen};
}

std::optional<Port> HttpPort(const pipeline::GatewaySpec& spec) {
  if (spec.http_listen.empty()) return std::nullopt;
  return Port(spec, "HTTP", "http_listen", spec.http_listen);
}

std::shared_ptr<grpc::ServerCredentials> GrpcCredentials(const std::optional<TlsFiles>& tls) {
  if (!tls) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options;
  options.pem_key_cert_pairs.push_back({tls->key, tls->certificate});
  options.pem_root_certs = tls->client_ca;
  if (!tls->client_ca.empty())
    options.client_certificate_request = GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY;
  return grpc::SslServerCredentials(options);
}

void Configure(grpc::ServerBuilder& builder, const pipeline::GatewaySpec& spec) {
  // gRPC would check a size only once it had the whole message, and could not say what to use
  // instead.
  builder.SetMaxReceiveMessageSize(-1);
  // Past its quota, gRPC resets calls at random. The quota is large enough that no
  // single message can cause that.
  grpc::ResourceQuota quota;
  quota
      .Resize(spec.max_bytes + 2 * spec.max_message + 4 * kGiB +
              std::uint64_t{2} * spec.max_requests * kWindowBytes)
      .SetMaxThreads(kMostBlockingThreads);
  builder.SetResourceQuota(quota);
  // gRPC would widen its windows until the messages of waiting calls were all in memory.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kWindowBytes);
  // These find clients that have vanished, and let others keep their connections warm.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             static_cast<int>(std::min<std::int64_t>(
                                 spec.min_ping_interval / std::chrono::milliseconds(1), INT_MAX)));
}

// Each client's connection takes one, and the usual soft limit is 1,024.
void RaiseDescriptorLimit() {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, 65'536));
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

// Returns whether every pipeline is ready.
bool PublishHealth(GatewayState& gateway, grpc::Server& server,
                   std::map<std::string, bool>& published) {
  bool all = true;
  for (const pipeline::PipelineSpec& one : gateway.spec.pipelines) {
    const bool ready = gateway.IsReady(one);
    const auto [entry, fresh] = published.emplace(one.name, ready);
    if (std::exchange(entry->second, ready) != ready || fresh)
      server.GetHealthCheckService()->SetServingStatus(one.name, ready);
    all = all && ready;
  }
  return all;
}

void Drain(GatewayState& gateway, grpc::Server& server, const std::function<void()>& tick) {
  const Duration timeout = gateway.spec.gateway.drain_timeout;
  base::Log(LogLevel::kInfo, "draining, for up to {}", base::FormatDuration(timeout));
  gateway.is_draining = true;
  gateway.service.SetReady(false);
  server.GetHealthCheckService()->Shutdown();
  SendGoaways(server);
  for (const base::Time end = base::Clock::now() + std::min(timeout, kTimeForLastCalls);
       base::Clock::now() < end; tick())
    std::this_thread::sleep_for(kQuickSweep);
  gateway.admission->Close();
  auto stopped = std::async(std::launch::async, [&] { server.Shutdown(); });
  const auto await_calls = [&](Duration time) {
    for (const base::Time deadline = base::After(base::Clock::now(), time);
         base::Clock::now() < deadline && !gateway.calls.empty(); tick())
      std::this_thread::sleep_for(kQuickSweep);
  };
  await_calls(timeout - std::min(timeout, kTimeForLastCalls));
  if (const std::uint32_t left = gateway.admission->requests())
    base::Log(LogLevel::kWarning, "stopping with {} requests in flight", left);
  gateway.calls.AbortAll(
      {Code::kUnavailable, "the gateway is stopping, and its drain_timeout has passed"});
  await_calls(kFinalStatusTimeout);
  // Clients that watch our health never end their calls.
  if (stopped.wait_for(kFinalStatusTimeout) == std::future_status::timeout)
    grpc_server_cancel_all_calls(server.c_server());
}

}  // namespace

void CheckGateway(const pipeline::GatewaySpec& spec) {
  GrpcPort(spec);
  HttpPort(spec);
  ReadToken(spec.token_file);
}

void RunGateway(pipeline::Spec spec, const std::string& name, const Config& config,
                const Console& console) {
  // Use one heap. With a heap for each thread, each would keep its own peak of memory.
  ::mallopt(M_ARENA_MAX, 1);  // NOLINT(concurrency-mt-unsafe): there is no other thread yet.
  RaiseDescriptorLimit();
  const Port grpc_port = GrpcPort(spec.gateway);
  const std::optional<Port> http_port = HttpPort(spec.gateway);
  GatewayState gateway(std::move(spec), name, config);

  grpc::EnableDefaultHealthCheckService(true);
  grpc::health::v1::HealthCheckRequest::descriptor();  // This links it in, for reflection.
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  const auto connections = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      GrpcCredentials(grpc_port.tls));
  Configure(builder, gateway.spec.gateway);
  const Services services(builder, gateway);
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (!server) throw ConfigError("gRPC has refused to start");
  const Duration silence = gateway.spec.gateway.stall_timeout;
  Listener listener("gRPC", grpc_port.address.host, grpc_port.address.port.value(), silence);
  std::optional<HttpServer> http_server;
  std::optional<Listener> http_listener;
  if (http_port) {
    http_server.emplace(gateway, http_port->tls);
    http_listener.emplace("HTTP", http_port->address.host, http_port->address.port.value(),
                          silence);
    http_listener->Start([&](int descriptor) { http_server->Add(descriptor); });
    console.print_line("HTTP is at " + http_port->Show(*http_listener));
  }
  listener.Start([&](int descriptor) {
    // Newer releases of gRPC refuse a connection with no listener_fd, which they only pass along.
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection{
        .listener_fd = descriptor, .fd = descriptor};
    connections->HandleNewConnection(&connection);
  });
  for (const std::string& service : Services::Names())
    server->GetHealthCheckService()->SetServingStatus(service, true);
  std::map<std::string, bool> published;
  PublishHealth(gateway, *server, published);
  gateway.service.SetReady(true);
  console.print_line(fmt::format("{}{}", kListening, grpc_port.Show(listener)));

  const auto tick = [&] {
    gateway.Tick();
    if (http_server) http_server->Sweep();
  };
  for (bool announced = false; !console.await_stop(announced ? kSweepInterval : kQuickSweep);) {
    tick();
    gateway.service.SetHealthy(!listener.has_failed() &&
                               !(http_listener && http_listener->has_failed()));
    if (PublishHealth(gateway, *server, published) && !std::exchange(announced, true))
      console.print_line(kReady);
  }
  listener.Stop();
  http_listener.reset();
  Drain(gateway, *server, tick);
}

}  // namespace tensorferry::gateway
