#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <thread>

#include "metrics/listener.h"

struct MHD_Daemon;

namespace tensorferry::metrics {

struct Response {
  unsigned status = 200;
  std::string body;
  const char* content_type = "text/plain; charset=utf-8";
};

// Answers GET and HEAD on one thread, which sleeps until a client calls. A forked child must not
// destroy its copy.
//
// This is libmicrohttpd. prometheus-cpp's Exposer has no health checks, and CivetWeb, which it runs
// on, ignores SIGPIPE for the whole process, hides its socket and on Debian has no IPv6.
class HttpServer {
 public:
  // An exception becomes status 500.
  using Handler = std::function<Response(std::string_view path)>;

  // Throws ConfigError if `address` cannot be bound.
  HttpServer(const ListenAddress& address, Handler handler);
  // Waits for the handler, if it is running.
  ~HttpServer();
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;

  // With the port that was bound.
  const ListenAddress& address() const { return listener_.address; }

 private:
  void Serve();
  void Accept();

  Listener listener_;
  Handler handler_;
  io::Fd stop_;
  std::unique_ptr<MHD_Daemon, void (*)(MHD_Daemon*)> daemon_;
  std::thread thread_;
};

}  // namespace tensorferry::metrics
