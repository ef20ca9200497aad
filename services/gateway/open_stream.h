#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <thread>

#include "gateway/open_request.h"

namespace tensorferry::gateway {

// One call of ModelStreamInfer. Its requests run side by side, each on a thread of its own, and one
// that fails does not end it.
class OpenStream {
 public:
  OpenStream(GatewayState& gateway, Call& call) : gateway_(gateway), call_(call) {}

  // Returns once the client has closed its side and every request has ended.
  void Serve();

 private:
  struct Request;
  struct RequestThread {
    std::thread thread;
    std::atomic<bool> done{false};
  };

  void ReadRequests();
  bool Read(grpc::ByteBuffer& buffer);
  void Begin(grpc::ByteBuffer& buffer);
  void Run(Request& request);
  void Report(const Request& request, const Failure& failure);

  GatewayState& gateway_;
  Call& call_;
  std::list<RequestThread> threads_;
  std::atomic<int> active_{0};
  std::atomic<base::Time> last_active_{base::Clock::now()};
};

}  // namespace tensorferry::gateway
