#include "gateway/acceptor.h"

#include "base/thread.h"

namespace tensorferry::gateway {
namespace {

constexpr int kMaxIdleThreads = 4;

}  // namespace

Acceptor::Acceptor(GatewayState& gateway, grpc::Server& server,
                   grpc::ServerCompletionQueue& arrivals, RawMethod method)
    : gateway_(gateway), server_(server), arrivals_(arrivals), method_(std::move(method)) {
  const base::MutexLock lock(mutex_);
  AddThread();
}

Acceptor::~Acceptor() {
  server_.Shutdown(std::chrono::system_clock::now());
  base::MutexLock lock(mutex_);
  while (threads_ > 0) thread_ended_.wait(lock);
}

void Acceptor::AddThread() {
  if (threads_ == MaxCallThreads(gateway_.spec.gateway))
    throw Exhausted("the gateway has no thread left for this call");
  base::StartThread("tf-call", [this] {
    while (ServeNext()) {
    }
  }).detach();
  ++threads_;
}

bool Acceptor::ServeNext() {
  std::optional<Call> call(std::in_place, gateway_.watchdog);
  base::MutexLock accepting(accept_mutex_);
  const bool accepted = call->Accept(method_.request, arrivals_);
  accepting.unlock();
  if (accepted) {
    grpc::Status status;
    try {
      {
        const base::MutexLock lock(mutex_);
        if (++serving_ == threads_) AddThread();
      }
      status = method_.serve(gateway_, *call);
    } catch (const std::exception& error) {
      status = ToStatus(Failure::Of(error));
    }
    call->Finish(status);
  }
  call.reset();  // The server may be destroyed as soon as the last thread is counted out.

  const base::MutexLock lock(mutex_);
  if (accepted && threads_ - --serving_ <= kMaxIdleThreads) return true;
  --threads_;
  thread_ended_.notify_all();
  return false;
}

}  // namespace tensorferry::gateway
