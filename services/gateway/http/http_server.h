#pragma once

#include <microhttpd.h>

#include <map>
#include <memory>
#include <optional>

#include "gateway/http/http_call.h"
#include "gateway/rpc/credentials.h"
#include "gateway/state.h"

namespace tensorferry::gateway {

// Serves HTTP on the connections that it is given, with a few threads.
class HttpServer {
 public:
  // Throws ConfigError.
  HttpServer(GatewayState& gateway, std::optional<TlsFiles> tls);
  ~HttpServer();
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;

  // Takes the descriptor over.
  void Add(int socket);

 private:
  static MHD_Result OnAccess(void* server, MHD_Connection* connection, const char* path,
                             const char* method, const char* version, const char* upload,
                             std::size_t* upload_size, void** call);
  static void OnCompleted(void* server, MHD_Connection* connection, void** call,
                          MHD_RequestTerminationCode why);
  static void OnConnection(void* server, MHD_Connection* connection, void** context,
                           MHD_ConnectionNotificationCode event);
  // Null once it is stopping.
  HttpCall* Start(MHD_Connection* connection, const char* method, const char* path);

  GatewayState& gateway_;
  const std::optional<TlsFiles> tls_;
  base::Mutex mutex_;
  std::map<void*, std::shared_ptr<HttpCall>> calls_ TF_GUARDED_BY(mutex_);
  bool is_stopping_ TF_GUARDED_BY(mutex_) = false;
  MHD_Daemon* daemon_ = nullptr;
};

}  // namespace tensorferry::gateway
