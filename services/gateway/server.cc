#include "gateway/server.h"

#include <fmt/core.h>
#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>
#include <malloc.h>

#include <future>

#include "base/log.h"
#include "base/text.h"
#include "gateway/services.h"
#include "grpc/health/v1/health.pb.h"
#include "transport/address.h"

namespace tensorferry::gateway {
namespace {

constexpr Duration kSweepInterval = std::chrono::milliseconds(200);
constexpr Duration kQuickSweep = std::chrono::milliseconds(20);
constexpr Duration kFinalStatusTimeout = std::chrono::seconds(1);
constexpr int kWindowBytes = 512 * 1024;

transport::Address ParseListen(const std::string& text) {
  try {
    transport::Address address = transport::Address::ParseTcp("tcp://" + text);
    if (address.port && address.key.empty()) return address;
  } catch (const InvalidArgument&) {
    // That error's text mentions tcp://, which the user did not write.
  }
  throw ConfigError("gateway.grpc_listen: expected HOST:PORT, such as 127.0.0.1:8001, not " +
                    base::Quote(text));
}

std::string HostAndPort(const transport::Address& address) {
  return address.ToString().substr(std::string_view("tcp://").size());
}

std::shared_ptr<grpc::ServerCredentials> Credentials(const pipeline::GatewaySpec& spec,
                                                     const transport::Address& address) {
  const std::vector<std::string> hosts = LookUp(address.host);
  if (spec.tls_cert.empty() != spec.tls_key.empty() ||
      (spec.tls_cert.empty() && !spec.tls_client_ca.empty())) {
    throw ConfigError("TLS needs both gateway.tls_cert and gateway.tls_key");
  }
  if (spec.tls_cert.empty()) {
    const auto is_loopback = [](const std::string& host) {
      return host == "::1" || host.starts_with("127.");
    };
    if (spec.insecure || std::ranges::all_of(hosts, is_loopback))
      return grpc::InsecureServerCredentials();
    throw ConfigError(
        fmt::format("gRPC at {} would be open to other machines without TLS. Set gateway.tls_cert "
                    "and gateway.tls_key, "
                    "or gateway.insecure: true if the network is trusted",
                    base::Quote(spec.grpc_listen)));
  }
  grpc::SslServerCredentialsOptions options;
  options.pem_key_cert_pairs.push_back(
      {ReadSecret("tls_key", spec.tls_key), ReadSecret("tls_cert", spec.tls_cert)});
  if (!spec.tls_client_ca.empty()) {
    options.pem_root_certs = ReadSecret("tls_client_ca", spec.tls_client_ca);
    options.client_certificate_request = GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY;
  }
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
      .SetMaxThreads(MaxCallThreads(spec));
  builder.SetResourceQuota(quota);
  // gRPC would widen its windows until the messages of waiting calls were all in memory.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kWindowBytes);
  // A second gateway on the port must be an error.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // These find clients that have vanished, and let others keep their connections warm.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000);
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

void Drain(GatewayState& gateway, grpc::Server& server) {
  const Duration timeout = gateway.spec.gateway.drain_timeout;
  base::Log(LogLevel::kInfo, "draining, for up to {}", base::FormatDuration(timeout));
  gateway.service.SetReady(false);
  server.GetHealthCheckService()->Shutdown();
  gateway.admission.Close();
  auto stopped = std::async(std::launch::async, [&] { server.Shutdown(); });
  const base::Time deadline = base::After(base::Clock::now(), timeout);
  while (stopped.wait_for(kQuickSweep) == std::future_status::timeout &&
         base::Clock::now() < deadline && gateway.admission.requests() + gateway.open_streams > 0) {
    gateway.watchdog.Sweep();
  }
  if (const std::uint32_t left = gateway.admission.requests())
    base::Log(LogLevel::kWarning, "stopping with {} requests in flight", left);
  // Clients that watch our health never end their calls.
  if (stopped.wait_for(kFinalStatusTimeout) == std::future_status::timeout)
    grpc_server_cancel_all_calls(server.c_server());
}

}  // namespace

void CheckGateway(const pipeline::GatewaySpec& spec) {
  Credentials(spec, ParseListen(spec.grpc_listen));
  ReadToken(spec.token_file);
}

void RunGateway(pipeline::Spec spec, const std::string& name, const Config& config,
                const Console& console) {
  // Use one heap. With a heap for each thread, each would keep its own peak of memory.
  ::mallopt(M_ARENA_MAX, 1);  // NOLINT(concurrency-mt-unsafe): there is no other thread yet.
  transport::Address address = ParseListen(spec.gateway.grpc_listen);
  const auto credentials = Credentials(spec.gateway, address);
  GatewayState gateway(std::move(spec), name, config);

  grpc::EnableDefaultHealthCheckService(true);
  grpc::health::v1::HealthCheckRequest::descriptor();  // This links it in, for reflection.
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort(HostAndPort(address), credentials, &port);
  Configure(builder, gateway.spec.gateway);
  const RpcService chunked = AddChunkedService(builder);
  const RpcService open = AddOpenInferenceService(builder, gateway);
  const auto chunked_arrivals = builder.AddCompletionQueue();
  const auto open_arrivals = builder.AddCompletionQueue();
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (!server) {
    throw ConfigError(fmt::format(
        "cannot serve gRPC at {}: the port is taken, or the address is not this machine's{}",
        base::Quote(gateway.spec.gateway.grpc_listen),
        gateway.spec.gateway.tls_cert.empty()
            ? ""
            : ", or the TLS files are not PEM that belongs together"));
  }
  const Acceptor chunked_calls(gateway, *server, *chunked_arrivals, chunked.raw_method);
  const Acceptor open_calls(gateway, *server, *open_arrivals, open.raw_method);
  address.port = port;
  std::map<std::string, bool> published;
  PublishHealth(gateway, *server, published);
  gateway.service.SetReady(true);
  console.print_line(fmt::format("{}{}", kListening, HostAndPort(address)));

  for (bool announced = false; !console.await_stop(announced ? kSweepInterval : kQuickSweep);) {
    gateway.watchdog.Sweep();
    if (PublishHealth(gateway, *server, published) && !std::exchange(announced, true))
      console.print_line(kReady);
  }
  Drain(gateway, *server);
}

}  // namespace tensorferry::gateway
