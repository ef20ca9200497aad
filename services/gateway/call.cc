#include "gateway/call.h"

#include <utility>

#include "base/text.h"

namespace tensorferry::gateway {

// Clients refuse trailers over 8 KiB, and gRPC writes a byte as up to three.
grpc::Status ToStatus(const pipeline::Failure& failure) {
  constexpr std::size_t kLongestStatus = 1500;
  std::string text = base::Printable(failure.what());
  if (text.size() > kLongestStatus) text = base::Printable(text.substr(0, kLongestStatus)) + "...";
  return {static_cast<grpc::StatusCode>(failure.code()), text};
}

std::string HeaderOf(const grpc::ServerContext& context, std::string_view name) {
  const auto found = context.client_metadata().find({name.data(), name.size()});
  return found == context.client_metadata().end()
             ? ""
             : std::string(found->second.begin(), found->second.end());
}

Watchdog::Watch::Watch(Watchdog& watchdog, grpc::ServerContext& context,
                       std::function<bool()> overdue)
    : watchdog_(watchdog), context_(context) {
  const base::MutexLock lock(watchdog_.mutex_);
  watchdog_.watches_.emplace(this, std::move(overdue));
}

Watchdog::Watch::~Watch() {
  const base::MutexLock lock(watchdog_.mutex_);
  watchdog_.watches_.erase(this);
}

void Watchdog::Sweep() {
  const base::MutexLock lock(mutex_);
  std::erase_if(watches_, [](const auto& entry) {
    if (!entry.second()) return false;
    entry.first->context_.TryCancel();
    return true;
  });
}

base::Time Call::Deadline(Duration most) const {
  const auto deadline = context_.deadline();
  const bool has_one = deadline != std::chrono::system_clock::time_point::max();
  return base::After(
      base::Clock::now(),
      has_one ? std::min<Duration>(most, deadline - std::chrono::system_clock::now()) : most);
}

bool Call::Accept(const Requester& request, grpc::ServerCompletionQueue& arrivals) {
  context_.AsyncNotifyWhenDone(&ended_);
  request(&context_, &stream_, &queue_, &arrivals, this);
  void* tag = nullptr;
  bool accepted = false;
  return arrivals.Next(&tag, &accepted) && accepted;
}

void Call::Finish(const grpc::Status& status) {
  Result sent;
  stream_.Finish(status, &sent);
  AwaitResult(sent);
  AwaitResult(ended_);
}

// One thread polls the queue at a time, and records results for the others too.
bool Call::AwaitResult(const Result& result) {
  base::MutexLock lock(mutex_);
  while (!result) {
    if (std::exchange(polling_, true)) {
      polled_.wait(lock);
      continue;
    }
    void* tag = nullptr;
    bool succeeded = false;
    lock.unlock();
    queue_.Next(&tag, &succeeded);
    lock.lock();
    *static_cast<Result*>(tag) = succeeded;
    polling_ = false;
    polled_.notify_all();
  }
  return *result;
}

bool Call::IsCancelled() {
  const base::MutexLock lock(mutex_);
  void* tag = nullptr;
  bool succeeded = false;
  while (!polling_ && queue_.AsyncNext(&tag, &succeeded, gpr_inf_past(GPR_CLOCK_MONOTONIC)) ==
                          grpc::CompletionQueue::GOT_EVENT) {
    *static_cast<Result*>(tag) = succeeded;
  }
  return ended_.has_value() && context_.IsCancelled();
}

bool Call::Read(grpc::ByteBuffer& buffer, std::function<bool()> overdue) {
  const Watchdog::Watch watch(watchdog_, context_, std::move(overdue));
  Result read;
  stream_.Read(&buffer, &read);
  return AwaitResult(read);
}

void Call::Write(const RawResponse& raw, base::Time deadline) {
  const Watchdog::Watch watch(watchdog_, context_,
                              [deadline] { return base::Clock::now() > deadline; });
  const base::MutexLock lock(write_mutex_);
  Result written;
  stream_.Write(raw.Finish(), &written);
  if (!AwaitResult(written))
    throw pipeline::Failure(pipeline::Code::kCancelled, "the client has gone");
}

}  // namespace tensorferry::gateway
