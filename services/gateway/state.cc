#include "gateway/state.h"

#include <fmt/format.h>
#include <unistd.h>

#include "base/text.h"
#include "config/words.h"
#include "io/kernel_files.h"
#include "metrics/families.h"

namespace tensorferry::gateway {
namespace {

// The time that this takes does not reveal where the two differ.
bool ConstantTimeEquals(std::string_view given, std::string_view secret) {
  volatile unsigned difference = given.size() == secret.size() ? 0 : 1;
  for (std::size_t i = 0; i < given.size(); ++i) {
    difference = difference | static_cast<unsigned>(given[i] != secret[i % secret.size()]);
  }
  return difference == 0;
}

// Where nothing spills, replies from other nodes need the other half.
std::uint64_t ArenaForInputs(pipeline::Service& service) {
  if (service.config().on_full != OnFull::kWait) return UINT64_MAX;
  return static_cast<std::uint64_t>(service.endpoint().stats().at("arena_limit_bytes")) / 2;
}

}  // namespace

std::string ReadSecret(std::string_view key, const std::string& path) {
  const std::string why =
      ::access(path.c_str(), R_OK) == 0 ? "it is empty, or not a file" : base::FormatErrno(errno);
  std::string text = io::ReadText(path);
  if (text.empty())
    throw ConfigError(fmt::format("gateway.{}: cannot read {}: {}", key, base::Quote(path), why));
  return text;
}

std::string ReadToken(const std::string& path) {
  if (path.empty()) return "";
  const std::string text = ReadSecret("token_file", path);
  const std::string_view token =
      config::Trim(std::string_view(text).substr(text.starts_with("\ufeff") ? 3 : 0));
  if (token.empty() || !std::ranges::all_of(token, [](char c) { return c > ' ' && c <= '~'; })) {
    throw ConfigError(fmt::format("gateway.token_file: {} must hold one word of printable ASCII",
                                  base::Quote(path)));
  }
  return std::string(token);
}

GatewayState::GatewayState(pipeline::Spec file, const std::string& name, const Config& config)
    : spec(std::move(file)),
      token(ReadToken(spec.gateway.token_file)),
      service(name, config, spec.gateway.request_timeout),
      admission(
          std::make_shared<Admission>(spec.gateway, ArenaForInputs(service), service.recorder())) {
  for (const pipeline::PipelineSpec& one : spec.pipelines)
    service.recorder().Add(metrics::kGatewayRequests, {one.name, "OK"}, 0);
  Tick();
}

GatewayState::~GatewayState() {
  loaders.Finish();
  wakers.Finish();
  dispatcher.Close();
}

void GatewayState::Tick() {
  service.recorder().Set(metrics::kGatewayStalled, {}, static_cast<double>(calls.Tick()));
  sequences.Tick(base::Clock::now());
  tracer.Tick();
}

std::function<void()> GatewayState::Waker(const std::shared_ptr<Call>& call,
                                          std::function<void()> task) {
  return [this, weak = std::weak_ptr(call), task = std::move(task)] {
    wakers.Post([weak, task] {
      if (const auto alive = weak.lock()) alive->Post(task);
    });
  };
}

void GatewayState::Authenticate(const std::string& authorization) const {
  if (token.empty()) return;
  constexpr std::string_view kScheme = "bearer ";
  if (!config::Lowercase(authorization).starts_with(kScheme)) {
    throw Failure(Code::kUnauthenticated,
                  "this gateway needs the header 'authorization: Bearer TOKEN'");
  }
  if (!ConstantTimeEquals(config::Trim(std::string_view(authorization).substr(kScheme.size())),
                          token)) {
    throw Failure(Code::kUnauthenticated, "the bearer token is wrong");
  }
}

const pipeline::PipelineSpec& GatewayState::Find(const std::string& name) const {
  if (const pipeline::PipelineSpec* found = spec.FindPipeline(name)) return *found;
  std::vector<std::string_view> names;
  names.reserve(spec.pipelines.size());
  for (const pipeline::PipelineSpec& one : spec.pipelines) names.emplace_back(one.name);
  // Triton's clients know the error by its first words.
  throw Failure(
      Code::kNotFound,
      fmt::format("Request for unknown model: there is no pipeline {}. This gateway has {}",
                  base::Quote(name), fmt::join(names, ", ")));
}

}  // namespace tensorferry::gateway
