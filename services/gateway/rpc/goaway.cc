#include "gateway/rpc/goaway.h"

#include <grpcpp/alarm.h>

#include <future>

// What a grpc_server is. gRPC exports this call, but installs no header for it.
namespace grpc_core {
class Server {
 public:
  void SendGoaways();
};
}  // namespace grpc_core

namespace tensorferry::gateway {

void SendGoaways(grpc::Server& server) {
  // The call needs gRPC's execution context, which an alarm's thread has.
  const auto sent = std::make_shared<std::promise<void>>();
  grpc::Alarm alarm;
  alarm.Set(std::chrono::system_clock::now(), [&server, sent](bool) {
    reinterpret_cast<grpc_core::Server*>(server.c_server())->SendGoaways();
    sent->set_value();
  });
  sent->get_future().wait();
}

}  // namespace tensorferry::gateway
