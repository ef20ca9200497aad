#include "gateway/http/http_server.h"

#include <gnutls/gnutls.h>
#include <gnutls/x509.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <vector>

#include "gateway/http/routes.h"

namespace tensorferry::gateway {
namespace {

constexpr std::intptr_t kHttpThreads = 4;
// The listener keeps them within the limit of descriptors.
constexpr std::intptr_t kMostHttpConnections = 1 << 20;
// For the headers, and then for each piece of the body.
constexpr std::intptr_t kBytesForEachConnection = 32 * kKiB;

}  // namespace

HttpServer::HttpServer(GatewayState& gateway, std::optional<TlsFiles> tls)
    : gateway_(gateway), tls_(std::move(tls)) {
  const auto idle = std::chrono::ceil<std::chrono::seconds>(
      std::min<Duration>(gateway.spec.gateway.stall_timeout, std::chrono::hours(24)));
  std::vector<MHD_OptionItem> options = {
      {MHD_OPTION_THREAD_POOL_SIZE, kHttpThreads, nullptr},
      {MHD_OPTION_CONNECTION_LIMIT, kMostHttpConnections, nullptr},
      {MHD_OPTION_CONNECTION_MEMORY_LIMIT, kBytesForEachConnection, nullptr},
      {MHD_OPTION_CONNECTION_TIMEOUT, idle.count(), nullptr}};
  const auto add = [&](MHD_OPTION option, const char* text) {
    options.push_back({option, 0, const_cast<char*>(text)});
  };
  if (tls_) {
    add(MHD_OPTION_HTTPS_MEM_KEY, tls_->key.c_str());
    add(MHD_OPTION_HTTPS_MEM_CERT, tls_->certificate.c_str());
    add(MHD_OPTION_HTTPS_PRIORITIES, "NORMAL:-VERS-ALL:+VERS-TLS1.3:+VERS-TLS1.2");
    if (!tls_->client_ca.empty()) add(MHD_OPTION_HTTPS_MEM_TRUST, tls_->client_ca.c_str());
  }
  options.push_back({MHD_OPTION_END, 0, nullptr});
  const unsigned flags =
      MHD_USE_EPOLL_INTERNAL_THREAD | MHD_USE_NO_LISTEN_SOCKET | MHD_ALLOW_SUSPEND_RESUME;
  daemon_ =
      MHD_start_daemon(tls_ ? flags | MHD_USE_TLS : flags, 0, nullptr, nullptr, OnAccess, this,
                       MHD_OPTION_NOTIFY_COMPLETED, OnCompleted, this, MHD_OPTION_NOTIFY_CONNECTION,
                       OnConnection, this, MHD_OPTION_ARRAY, options.data(), MHD_OPTION_END);
  if (daemon_ == nullptr)
    throw ConfigError(tls_ ? "libmicrohttpd has refused to start, or refuses the TLS files"
                           : "libmicrohttpd has refused to start");
}

HttpServer::~HttpServer() {
  {
    const base::MutexLock lock(mutex_);
    is_stopping_ = true;
    for (const auto& [key, call] : calls_) call->HangUp();
  }
  MHD_stop_daemon(daemon_);
}

void HttpServer::Add(int socket) {
  sockaddr_storage client{};
  socklen_t size = sizeof client;
  ::getpeername(socket, reinterpret_cast<sockaddr*>(&client), &size);
  MHD_add_connection(daemon_, socket, reinterpret_cast<sockaddr*>(&client), size);
}

void HttpServer::Sweep() {
  const base::MutexLock lock(mutex_);
  std::vector<pollfd> watched;
  watched.reserve(sockets_.size());
  for (const int socket : sockets_) watched.push_back({socket, POLLRDHUP, 0});
  ::poll(watched.data(), watched.size(), 0);
  for (const pollfd& one : watched) {
    if (int unread = 0; one.revents != 0 && ::ioctl(one.fd, FIONREAD, &unread) == 0 && unread == 0)
      ::shutdown(one.fd, SHUT_RDWR);
  }
}

void HttpServer::OnConnection(void* server, MHD_Connection* connection, void** /*context*/,
                              MHD_ConnectionNotificationCode event) {
  auto& self = *static_cast<HttpServer*>(server);
  const int socket =
      MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
  const base::MutexLock lock(self.mutex_);
  if (event != MHD_CONNECTION_NOTIFY_STARTED) return static_cast<void>(self.sockets_.erase(socket));
  self.sockets_.insert(socket);
  self.RequireCertificate(connection);
}

// By itself, libmicrohttpd asks for a client's certificate, and checks nothing.
void HttpServer::RequireCertificate(MHD_Connection* connection) const {
  if (!tls_ || tls_->client_ca.empty()) return;
  auto* const session = static_cast<gnutls_session_t>(
      MHD_get_connection_info(connection, MHD_CONNECTION_INFO_GNUTLS_SESSION)->tls_session);
  static gnutls_typed_vdata_st purpose{
      GNUTLS_DT_KEY_PURPOSE_OID,
      reinterpret_cast<unsigned char*>(const_cast<char*>(GNUTLS_KP_TLS_WWW_CLIENT)), 0};
  gnutls_certificate_server_set_request(session, GNUTLS_CERT_REQUIRE);
  gnutls_session_set_verify_cert2(session, &purpose, 1, 0);
}

HttpCall* HttpServer::Start(MHD_Connection* connection, const char* method, const char* path) {
  const auto call = std::make_shared<HttpCall>(connection, method, path, gateway_.calls,
                                               gateway_.spec.gateway.stall_timeout);
  {
    const base::MutexLock lock(mutex_);
    if (is_stopping_) return nullptr;
    calls_[call.get()] = call;
  }
  gateway_.calls.Add(call);
  call->Post([&gateway = gateway_, call] { ServeHttp(gateway, call); });
  return call.get();
}

MHD_Result HttpServer::OnAccess(void* server, MHD_Connection* connection, const char* path,
                                const char* method, const char* /*version*/, const char* upload,
                                std::size_t* upload_size, void** call) try {
  auto& self = *static_cast<HttpServer*>(server);
  if (*call == nullptr) *call = self.Start(connection, method, path);
  if (*call == nullptr) return MHD_NO;
  return static_cast<HttpCall*>(*call)->OnAccess({upload, std::exchange(*upload_size, 0)},
                                                 self.gateway_.is_draining);
} catch (const std::exception&) {
  return MHD_NO;  // Out of memory. This closes the connection.
}

void HttpServer::OnCompleted(void* server, MHD_Connection* /*connection*/, void** call,
                             MHD_RequestTerminationCode why) {
  auto& self = *static_cast<HttpServer*>(server);
  base::MutexLock lock(self.mutex_);
  const auto entry = self.calls_.extract(std::exchange(*call, nullptr));
  lock.unlock();
  if (entry) entry.mapped()->OnCompleted(why == MHD_REQUEST_TERMINATED_COMPLETED_OK);
}

}  // namespace tensorferry::gateway
