#include "metrics/http_server.h"

#include <microhttpd.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <exception>
#include <memory>
#include <utility>

#include "base/text.h"
#include "base/thread.h"
#include "tensorferry/error.h"

namespace tensorferry::metrics {
namespace {

constexpr unsigned kMostConnections = 64;
constexpr unsigned kIdleSeconds = 10;

Response Answer(const HttpServer::Handler& handler, std::string_view method, const char* path) {
  if (method != "GET" && method != "HEAD") return {.status = 405, .body = "use GET\n"};
  try {
    return handler(path);
  } catch (const std::exception& error) {
    return {.status = 500, .body = base::Printable(error.what()) + "\n"};
  }
}

// Answering before any body is read also closes the connection, so no client keeps one idle.
MHD_Result OnRequest(void* handler, MHD_Connection* connection, const char* path,
                     const char* method, const char* /*version*/, const char* /*upload*/,
                     std::size_t* /*upload_size*/, void** /*state*/) {
  Response answer = Answer(*static_cast<HttpServer::Handler*>(handler), method, path);
  const std::unique_ptr<MHD_Response, void (*)(MHD_Response*)> response(
      MHD_create_response_from_buffer(answer.body.size(), answer.body.data(),
                                      MHD_RESPMEM_MUST_COPY),
      MHD_destroy_response);
  if (!response) return MHD_NO;
  MHD_add_response_header(response.get(), MHD_HTTP_HEADER_CONTENT_TYPE, answer.content_type);
  MHD_add_response_header(response.get(), MHD_HTTP_HEADER_ALLOW, "GET, HEAD");
  return MHD_queue_response(connection, answer.status, response.get());
}

}  // namespace

// The socket and the thread are ours, not libmicrohttpd's, so that forks and signals treat them
// like our other sockets and threads.
HttpServer::HttpServer(const ListenAddress& address, Handler handler)
    : listener_(Listener::Bind(address)),
      handler_(std::move(handler)),
      stop_(io::Fd::Open([] { return ::eventfd(0, EFD_CLOEXEC); })),
      daemon_(MHD_start_daemon(MHD_USE_EPOLL | MHD_USE_NO_LISTEN_SOCKET, 0, nullptr, nullptr,
                               OnRequest, &handler_, MHD_OPTION_CONNECTION_LIMIT, kMostConnections,
                               MHD_OPTION_CONNECTION_TIMEOUT, kIdleSeconds, MHD_OPTION_END),
              MHD_stop_daemon) {
  if (!stop_ || !daemon_) {
    throw Exhausted("cannot start the metrics server: " + base::FormatErrno(errno));
  }
  thread_ = base::StartThread("tf-metrics", [this] { Serve(); });
}

HttpServer::~HttpServer() {
  ::eventfd_write(stop_.get(), 1);
  thread_.join();
}

void HttpServer::Serve() {
  const int connections = MHD_get_daemon_info(daemon_.get(), MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
  std::array<pollfd, 3> watched = {
      {{stop_.get(), POLLIN}, {listener_.socket.get(), POLLIN}, {connections, POLLIN}}};
  while (watched[0].revents == 0) {
    if (watched[1].revents != 0) Accept();
    MHD_run(daemon_.get());
    MHD_UNSIGNED_LONG_LONG milliseconds = 0;
    const bool timed = MHD_get_timeout(daemon_.get(), &milliseconds) == MHD_YES;
    ::poll(watched.data(), watched.size(), timed ? static_cast<int>(milliseconds) : -1);
  }
}

void HttpServer::Accept() {
  sockaddr_storage storage{};
  auto* client = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  const int socket = ::accept4(listener_.socket.get(), client, &size, SOCK_CLOEXEC | SOCK_NONBLOCK);
  if (socket >= 0) {
    MHD_add_connection(daemon_.get(), socket, client, size);  // Takes it, even when it refuses.
  } else if (errno != EAGAIN && errno != ECONNABORTED) {
    // Out of descriptors or memory. The client is still queued, so trying again at once would spin.
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

}  // namespace tensorferry::metrics
