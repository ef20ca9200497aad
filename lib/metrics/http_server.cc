#include "metrics/http_server.h"

#include <civetweb.h>
#include <dirent.h>
#include <fmt/core.h>
#include <netdb.h>
#include <sys/socket.h>

#include <array>
#include <charconv>
#include <csignal>
#include <exception>
#include <memory>
#include <utility>

#include "base/fork.h"
#include "base/text.h"
#include "base/thread.h"
#include "tensorferry/error.h"

namespace tensorferry::metrics {
namespace {

// Each CivetWeb thread begins by ignoring SIGPIPE for the whole process. This puts back what the
// application had. The threads do not need it: they run with the signal blocked.
class SigpipeKept {
 public:
  SigpipeKept() { ::sigaction(SIGPIPE, nullptr, &before_); }
  ~SigpipeKept() { ::sigaction(SIGPIPE, &before_, nullptr); }
  SigpipeKept(const SigpipeKept&) = delete;
  SigpipeKept& operator=(const SigpipeKept&) = delete;

 private:
  struct sigaction before_ {};
};

// Why CivetWeb would not start. It says so on the thread that starts it.
thread_local std::array<char, 256> first_complaint;

bool ListensAt(int fd, const ListenAddress& address) {
  int listening = 0;
  socklen_t size = sizeof listening;
  if (::getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listening, &size) != 0 || listening == 0) {
    return false;
  }
  sockaddr_storage storage{};
  auto* bound = reinterpret_cast<sockaddr*>(&storage);
  size = sizeof storage;
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (::getsockname(fd, bound, &size) != 0 || bound->sa_family == AF_UNIX ||
      ::getnameinfo(bound, size, host.data(), host.size(), port.data(), port.size(),
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return false;
  }
  return port.data() == std::to_string(address.port) &&
         (host.data() == address.host || fmt::format("[{}]", host.data()) == address.host);
}

// CivetWeb neither takes a socket nor shows its own. -1 if there is no /proc.
int FindListener(const ListenAddress& address) {
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(::opendir("/proc/self/fd"), ::closedir);
  if (!listing) return -1;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the stream is this thread's own.
  while (const dirent* entry = ::readdir(listing.get())) {
    const std::string_view name = entry->d_name;
    int fd = -1;
    std::from_chars(name.data(), name.data() + name.size(), fd);
    if (ListensAt(fd, address)) return fd;
  }
  return -1;
}

}  // namespace

HttpServer::HttpServer(ListenAddress address, Handler handler)
    : address_(std::move(address)), handler_(std::move(handler)) {
  std::string complaint;
  // CivetWeb's threads inherit the signal mask of the one that starts them.
  base::StartThread("tf-metrics", [&] {
    Start();
    complaint = first_complaint.data();
  }).join();
  if (context_ == nullptr) {
    throw ConfigError(
        fmt::format("metrics.listen: cannot serve at {} ({}). Choose another address, or port 0 "
                    "for any free one",
                    address_.ToString(), base::Printable(complaint)));
  }
}

void HttpServer::Start() {
  // CivetWeb reads "+PORT" as every address of both families, and "[::]" as IPv6 alone.
  const std::string ports =
      address_.host == "[::]" ? fmt::format("+{}", address_.port) : address_.ToString();
  const std::string workers = std::to_string(kWorkers);
  std::array<const char*, 7> options = {
      "listening_ports", ports.c_str(),  //
      "num_threads",     workers.c_str(), "request_timeout_ms", "2000", nullptr};
  mg_callbacks callbacks{};
  callbacks.init_thread = OnThreadStart;
  callbacks.log_message = OnComplaint;
  callbacks.begin_request = OnRequest;

  // No child may inherit the socket before it is recorded, or the ignored SIGPIPE.
  const base::ForkGuard guard;
  const SigpipeKept sigpipe;
  context_ = mg_start(&callbacks, this, options.data());
  if (context_ == nullptr) return;
  // Short of threads, CivetWeb complains and runs with fewer, so some would never report.
  if (first_complaint[0] != '\0') {
    mg_stop(std::exchange(context_, nullptr));
    return;
  }
  threads_started_.wait();

  mg_server_port bound{};
  mg_get_server_ports(context_, 1, &bound);
  address_.port = static_cast<std::uint16_t>(bound.port);
  listener_ = FindListener(address_);
  if (listener_ >= 0) guard.AddDescriptor(listener_);
}

HttpServer::~HttpServer() {
  if (listener_ >= 0) {
    const base::ForkGuard guard;
    ::shutdown(listener_, SHUT_RDWR);  // Ends a poll that mg_stop would wait out, for up to 2 s.
    guard.RemoveDescriptor(listener_);
  }
  mg_stop(context_);
}

Response HttpServer::Answer(std::string_view method, std::string_view path) const {
  if (method != "GET" && method != "HEAD") return {.status = 405, .body = "use GET\n"};
  try {
    return handler_(path);
  } catch (const std::exception& error) {
    return {.status = 500, .body = base::Printable(error.what()) + "\n"};
  }
}

HttpServer& HttpServer::Of(const mg_context* context) {
  return *static_cast<HttpServer*>(mg_get_user_data(context));
}

void* HttpServer::OnThreadStart(const mg_context* context, int /*kind*/) {
  Of(context).threads_started_.count_down();
  return nullptr;
}

int HttpServer::OnComplaint(const mg_connection* /*connection*/, const char* message) {
  if (first_complaint[0] == '\0') {
    std::string_view(message).copy(first_complaint.data(), first_complaint.size() - 1);
  }
  return 1;
}

int HttpServer::OnRequest(mg_connection* connection) {
  const mg_request_info& request = *mg_get_request_info(connection);
  const std::string_view method = request.request_method;
  const Response response =
      Of(mg_get_context(connection))
          .Answer(method, request.local_uri != nullptr ? request.local_uri : "");
  std::string text = fmt::format(
      "HTTP/1.1 {} {}\r\nContent-Type: {}\r\nContent-Length: {}\r\nAllow: GET, HEAD\r\n"
      "Connection: close\r\n\r\n",
      response.status, mg_get_response_code_text(connection, response.status),
      response.content_type, response.body.size());
  if (method != "HEAD") text += response.body;
  mg_write(connection, text.data(), text.size());
  return response.status;
}

}  // namespace tensorferry::metrics
