#include "gateway/tracer.h"

#include <fmt/core.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/random.h"
#include "base/text.h"
#include "pipeline/python.h"
#include "tensorferry/error.h"

namespace tensorferry::gateway {
namespace {

constexpr Duration kTimeToExport = std::chrono::seconds(3);

// As tensorferry/_tracing.py reads it.
std::string ForExporter(const pipeline::v1::Spans& spans) {
  nlohmann::json list;
  for (const pipeline::v1::Spans::Span& span : spans.spans()) {
    auto attributes = nlohmann::json::object();
    for (const auto& [key, text] : span.texts()) attributes[key] = base::Printable(text);
    for (const auto& [key, number] : span.numbers()) attributes[key] = number;
    list.push_back({{"name", span.name()},
                    {"id", span.id()},
                    {"start", span.start()},
                    {"end", span.end()},
                    {"error", span.error()},
                    {"is_server", span.is_server()},
                    {"attributes", std::move(attributes)}});
  }
  const nlohmann::json whole = {
      {"trace", spans.trace()}, {"parent", spans.parent()}, {"spans", std::move(list)}};
  return whole.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

Tracer::Tracer(const pipeline::GatewaySpec& spec)
    : is_on_(spec.tracing), one_in_(spec.trace_one_in) {
  if (!is_on_) return;
  const base::MutexLock lock(mutex_);
  const int error = Start();
  if (char ready = 0; error == 0 && ::recv(socket_.get(), &ready, 1, 0) == 1) return;
  throw ConfigError(
      fmt::format("gateway.tracing: the exporter {}. It needs a Python with `pip install "
                  "'tensorferry-transport[tracing]'`",
                  error == 0 ? "has ended, for the reason above"
                             : "cannot be run: " + base::FormatErrno(error)));
}

Tracer::~Tracer() {
  socket_.Reset();
  const base::Time deadline = base::Clock::now() + kTimeToExport;
  while (exporter_ != 0 && ::waitpid(exporter_, nullptr, WNOHANG) == 0) {
    if (base::Clock::now() >= deadline) ::kill(exporter_, SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

int Tracer::Start() {
  std::array<int, 2> ends = {-1, -1};
  socket_ = io::Fd::Open([&] {
    ::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data());
    return ends[0];
  });
  if (!socket_) return errno;
  const int room = 4 * kMiB;  // The kernel may grant less.
  ::setsockopt(socket_.get(), SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
  std::vector<std::string> line = pipeline::PythonCommand("tensorferry._tracing");
  const std::array<char*, 4> arguments = {line.at(0).data(), line.at(1).data(), line.at(2).data(),
                                          nullptr};
  posix_spawn_file_actions_t actions{};
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  const int error =
      ::posix_spawnp(&exporter_, arguments[0], &actions, nullptr, arguments.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  ::close(ends[1]);
  if (error != 0) exporter_ = 0;
  return error;
}

bool Tracer::Samples(const std::string& traceparent) const {
  if (!is_on_) return false;
  // The lowest bit of the flags says whether the client's span is sampled.
  if (!traceparent.empty())
    return std::string_view("13579bdf").find(traceparent.back()) != std::string_view::npos;
  return one_in_ != 0 && base::RandomId() % one_in_ == 0;
}

void Tracer::Export(const pipeline::v1::Spans& spans) {
  if (!is_on_) return;
  const std::string packet = ForExporter(spans);
  const base::MutexLock lock(mutex_);
  if (::send(socket_.get(), packet.data(), packet.size(), MSG_DONTWAIT | MSG_NOSIGNAL) < 0 &&
      warnings_.Allow())
    base::Log(LogLevel::kWarning,
              "dropping spans, since the exporter does not keep up. Sample fewer requests "
              "(gateway.trace_one_in)");
}

void Tracer::Tick() {
  const base::MutexLock lock(mutex_);
  if (exporter_ != 0 && ::waitpid(exporter_, nullptr, WNOHANG) != 0) exporter_ = 0;
  if (!is_on_ || exporter_ != 0 || !restarts_.Allow()) return;
  base::Log(LogLevel::kWarning, "the exporter of spans has ended, and is started again");
  Start();
}

}  // namespace tensorferry::gateway
