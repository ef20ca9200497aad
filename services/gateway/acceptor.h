#pragma once

#include <grpcpp/server.h>

#include <condition_variable>

#include "base/mutex.h"
#include "gateway/state.h"

namespace tensorferry::gateway {

// How to get the calls of one or more gRPC methods, and how to serve each.
struct RawMethod {
  Call::Requester request;
  grpc::Status (*serve)(GatewayState&, Call&);
};

// The most threads that gRPC, or one Acceptor, may run. Requests and streams each get max_requests.
inline int MaxCallThreads(const pipeline::GatewaySpec& spec) {
  constexpr int kSpareThreads = 64;
  return 2 * static_cast<int>(spec.max_requests) + kSpareThreads;
}

// Accepts the calls of a RawMethod. The thread that accepts a call also serves it, while another
// thread waits for the next call.
class Acceptor {
 public:
  // `arrivals` is one of the server's completion queues, which nothing else may use.
  Acceptor(GatewayState& gateway, grpc::Server& server, grpc::ServerCompletionQueue& arrivals,
           RawMethod method);
  // Shuts the server down if it still runs, and waits for the threads.
  ~Acceptor();
  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;

 private:
  void AddThread() TF_REQUIRES(mutex_);
  // Accepts and serves one call. Returns false if this thread should end.
  bool ServeNext();

  GatewayState& gateway_;
  grpc::Server& server_;
  grpc::ServerCompletionQueue& arrivals_;
  const RawMethod method_;
  base::Mutex accept_mutex_;  // Held by the one thread that waits on `arrivals_`.

  base::Mutex mutex_;
  std::condition_variable thread_ended_;
  int threads_ TF_GUARDED_BY(mutex_) = 0;
  int serving_ TF_GUARDED_BY(mutex_) = 0;  // The threads that have a call.
};

}  // namespace tensorferry::gateway
