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
  OpenStream(Core& core, Call& call) : core_(core), call_(call) {}

  // Returns once the client has closed its side and every request has ended.
  void Serve();

 private:
  struct Request;
  struct Runner {
    std::thread thread;
    std::atomic<bool> done{false};
  };

  void Listen();
  bool Read(grpc::ByteBuffer& buffer);
  void Begin(grpc::ByteBuffer& buffer);
  void Run(Request& request);
  void Report(const Request& request, const Failure& failure);

  Core& core_;
  Call& call_;
  std::list<Runner> runners_;
  std::atomic<int> active_{0};
  std::atomic<base::Time> last_active_{base::Clock::now()};
};

}  // namespace tensorferry::gateway
