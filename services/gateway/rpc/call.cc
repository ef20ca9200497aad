#include "gateway/rpc/call.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/text.h"

namespace tensorferry::gateway {

namespace {

using pipeline::Code;
using pipeline::Failure;

constexpr std::uint64_t kQueueRoomBytes = 32 * kKiB;
constexpr std::size_t kQueueRoomMessages = 128;
// A write gets one stall_timeout for each so many bytes.
constexpr std::uint64_t kBytesForEachStallTimeout = 16 * kMiB;
constexpr int kMostTasksInARow = 16;
constexpr Duration kStalledAfter = std::chrono::seconds(1);

Failure ClientGone() { return {Code::kCancelled, "the client has gone"}; }

}  // namespace

// Clients refuse trailers over 8 KiB, and gRPC writes a byte as up to three.
grpc::Status ToStatus(const pipeline::Failure& failure) {
  constexpr std::size_t kLongestStatus = 1500;
  std::string text = base::Printable(failure.what());
  if (text.size() > kLongestStatus) text = base::Printable(text.substr(0, kLongestStatus)) + "...";
  return {static_cast<grpc::StatusCode>(failure.code()), text};
}

std::size_t CallList::Tick() {
  base::MutexLock lock(mutex_);
  const std::vector<std::shared_ptr<Call>> calls(calls_.begin(), calls_.end());
  lock.unlock();
  const base::Time stalled_since = base::Clock::now() - kStalledAfter;
  std::size_t stalled = 0;
  for (const auto& call : calls) {
    stalled += call->writing_since_.load() < stalled_since ? 1 : 0;
    call->Post([&one = *call] { one.Tick(); });
  }
  return stalled;
}

bool CallList::empty() const {
  const base::MutexLock lock(mutex_);
  return calls_.empty();
}

void CallList::Add(std::shared_ptr<Call> call) {
  const base::MutexLock lock(mutex_);
  calls_.insert(std::move(call));
}

Call::Call(CallList& list, Duration stall_timeout, Headers headers, base::Time client_deadline)
    : list_(list),
      stall_timeout_(stall_timeout),
      headers_(std::move(headers)),
      client_deadline_(client_deadline) {}

void Call::Post(std::function<void()> task) {
  {
    const base::MutexLock lock(mutex_);
    tasks_.push_back(std::move(task));
    if (std::exchange(running_tasks_, true)) return;
  }
  RunTasks();
}

void Call::RunTasks() {
  const std::shared_ptr<Call> self = shared_from_this();
  for (int count = 0; count < kMostTasksInARow; ++count) {
    base::MutexLock lock(mutex_);
    running_tasks_ = !tasks_.empty();
    if (!running_tasks_) return;
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    try {
      task();
      Flush();
    } catch (const std::exception& error) {
      Abort(Failure::Of(error));
    }
  }
  list_.overflow_.Post([self] { self->RunTasks(); });
}

void Call::Join(std::shared_ptr<Member> member) {
  Member* const key = member.get();
  members_.emplace(key, std::move(member));
}

std::vector<std::shared_ptr<Call::Member>> Call::Members() const {
  std::vector<std::shared_ptr<Member>> members;
  members.reserve(members_.size());
  for (const auto& [key, member] : members_) members.push_back(member);
  return members;
}

void Call::Read(std::function<void(grpc::ByteBuffer*)> then) {
  if (finished_) return;
  on_read_ = std::move(then);
  BeginRead(incoming_);
}

void Call::NoteRead(bool ok) {
  Post([this, ok] {
    grpc::ByteBuffer buffer;
    buffer.Swap(&incoming_);
    const auto then = std::exchange(on_read_, nullptr);
    if (finished_) return;
    if (!ok && has_client_gone()) return Abort(ClientGone());
    then(ok ? &buffer : nullptr);
  });
}

bool Call::has_room() const {
  return queued_bytes_ < kQueueRoomBytes && queue_.size() < kQueueRoomMessages;
}

void Call::Write(const RawResponse& raw) {
  if (finished_) return;
  queue_.push_back({raw.Finish(), nullptr});
  queued_bytes_ += raw.size();
}

void Call::AfterWrites(std::function<void()> then) {
  if (!finished_) queue_.push_back({{}, std::move(then)});
}

void Call::End(const grpc::Status& status) {
  AfterWrites([this, status] {
    finished_ = true;
    queue_.clear();
    SendStatus(status);
  });
}

void Call::Flush() {
  while (!outgoing_ && !queue_.empty()) {
    Queued next = std::move(queue_.front());
    queue_.pop_front();
    if (next.then) {
      next.then();
      continue;
    }
    // Small messages that wait together leave in one system call. The first write also has the
    // headers, and would not complete until something else made gRPC send them.
    const bool more_follows = !queue_.empty() && !queue_.front().then;
    const bool may_wait =
        outgoing_bytes_ != 0 && more_follows && next.message.Length() < kQueueRoomBytes;
    outgoing_.emplace().Swap(&next.message);
    outgoing_bytes_ = outgoing_->Length();
    writing_since_ = base::Clock::now();
    BeginWrite(*outgoing_, may_wait);
  }
}

void Call::NoteWritten(bool ok) {
  Post([this, ok] {
    queued_bytes_ -= outgoing_bytes_;
    outgoing_.reset();
    writing_since_ = base::kNever;
    if (!ok) Abort(ClientGone());
  });
}

void Call::Abort(const Failure& failure) {
  if (std::exchange(finished_, true)) return;
  queue_.clear();
  if (outgoing_) CutOff();
  for (const auto& member : Members()) member->OnAbort(failure);
  SendStatus(ToStatus(failure));
}

void Call::Tick() {
  if (!finished_ && has_client_gone()) Abort(ClientGone());
  const base::Time now = base::Clock::now();
  const auto timeouts = static_cast<std::int64_t>(1 + outgoing_bytes_ / kBytesForEachStallTimeout);
  if (!finished_ && outgoing_ && (now - writing_since_.load()) / timeouts > stall_timeout_) {
    const std::string why =
        fmt::format("the client has taken nothing for {} (gateway.stall_timeout)",
                    base::FormatDuration(stall_timeout_));
    base::Log(LogLevel::kWarning, "ending the call from {}: {}", base::Quote(client()), why);
    Abort({Code::kDeadlineExceeded, why});
  }
  for (const auto& member : Members()) member->OnTick(now);
}

void Call::NoteClientGone() {
  Post([this] { Abort(ClientGone()); });
}

void Call::NoteDone() {
  const std::shared_ptr<Call> self = shared_from_this();
  Post([this] { members_.clear(); });
  const base::MutexLock lock(list_.mutex_);
  list_.calls_.erase(self);
}

}  // namespace tensorferry::gateway
