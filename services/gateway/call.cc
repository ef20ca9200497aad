#include "gateway/call.h"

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
  const std::lock_guard lock(watchdog_.mutex_);
  watchdog_.watches_.emplace(this, std::move(overdue));
}

Watchdog::Watch::~Watch() {
  const std::lock_guard lock(watchdog_.mutex_);
  watchdog_.watches_.erase(this);
}

void Watchdog::Sweep() {
  const std::lock_guard lock(mutex_);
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

bool Call::IsCancelled() {
  const std::lock_guard lock(asking_);
  return context_.IsCancelled();
}

bool Call::Read(grpc::ByteBuffer& buffer, std::function<bool()> overdue) {
  const Watchdog::Watch watch(watchdog_, context_, std::move(overdue));
  return stream_.Read(&buffer);
}

void Call::Write(const OutgoingFrame& frame, base::Time deadline) {
  const Watchdog::Watch watch(watchdog_, context_,
                              [deadline] { return base::Clock::now() > deadline; });
  const std::lock_guard lock(writing_);
  if (!stream_.Write(frame.Finish()))
    throw pipeline::Failure(pipeline::Code::kCancelled, "the client has gone");
}

}  // namespace tensorferry::gateway
