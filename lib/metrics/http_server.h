#pragma once

#include <cstddef>
#include <functional>
#include <latch>
#include <string>
#include <string_view>

#include "metrics/listen_address.h"

struct mg_connection;
struct mg_context;

namespace tensorferry::metrics {

struct Response {
  int status = 200;
  std::string body;
  std::string_view content_type = "text/plain; charset=utf-8";
};

// Answers GET and HEAD through CivetWeb, which prometheus-cpp's Exposer also runs on. The Exposer
// itself has no way to add a health check.
//
// Construct one at a time. A forked child must not destroy its copy.
class HttpServer {
 public:
  // Called on the server's threads. An exception becomes status 500.
  using Handler = std::function<Response(std::string_view path)>;

  // Throws ConfigError if `address` cannot be bound.
  HttpServer(ListenAddress address, Handler handler);
  // Waits for the requests under way.
  ~HttpServer();
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;

  // With the port that was bound.
  const ListenAddress& address() const { return address_; }

 private:
  // A slow scrape or a silent client occupies one, and health checks must still get through.
  static constexpr std::ptrdiff_t kWorkers = 3;

  void Start();
  Response Answer(std::string_view method, std::string_view path) const;

  static HttpServer& Of(const mg_context* context);
  static void* OnThreadStart(const mg_context* context, int kind);
  static int OnComplaint(const mg_connection* connection, const char* message);
  static int OnRequest(mg_connection* connection);

  ListenAddress address_;
  Handler handler_;
  std::latch threads_started_{kWorkers + 1};  // One more accepts connections.
  mg_context* context_ = nullptr;
  int listener_ = -1;  // CivetWeb owns it.
};

}  // namespace tensorferry::metrics
