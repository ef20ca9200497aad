#include "gateway/admission.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "metrics/families.h"

namespace tensorferry::gateway {

using pipeline::Code;
using pipeline::Failure;

Admission::Admission(pipeline::GatewaySpec limits, std::uint64_t arena_bytes,
                     metrics::Recorder& recorder)
    : limits_(std::move(limits)), arena_bytes_(arena_bytes), recorder_(recorder) {
  const base::MutexLock lock(mutex_);
  Publish();
}

std::uint32_t Admission::requests() const {
  const base::MutexLock lock(mutex_);
  return requests_;
}

bool Admission::IsWantedSince(base::Time time) const {
  const base::MutexLock lock(mutex_);
  return last_refusal_ > time || !queues_[kMessage].waiting.empty() ||
         !queues_[kArena].waiting.empty();
}

std::uint64_t Admission::Used() const {
  const std::uint32_t paying =
      std::max(queues_[kMessage].holders, 1U) + std::max(queues_[kStream].holders, 1U) - 2;
  return bytes_ + paying * limits_.max_message;
}

bool Admission::Fits(const Claim& claim) const {
  const Queue& queue = queues_[claim.room_];
  if (queue.holders == 0) return true;
  if (claim.room_ == kArena) return queue.bytes + claim.bytes_ <= arena_bytes_;
  // There must be room for this message, and for every reader's copy of its message in the arena.
  if (claim.room_ == kMessage)
    return Used() + (queue.holders + 2) * limits_.max_message <= limits_.max_bytes;
  return (queue.holders + 1) * limits_.max_message <= limits_.max_bytes / 4 * 3 &&
         Used() + limits_.max_message <= limits_.max_bytes;
}

void Admission::Grant(Claim& claim) {
  ++queues_[claim.room_].holders;
  queues_[claim.room_].bytes += claim.bytes_;
  claim.granted_ = true;
}

void Admission::GrantWaiting() {
  for (Queue& queue : queues_) {
    while (!queue.waiting.empty() && Fits(*queue.waiting.front())) {
      Claim& claim = *queue.waiting.front();
      queue.waiting.pop_front();
      Grant(claim);
      claim.on_granted_();
    }
  }
}

void Admission::Refuse(const std::string& why) {
  last_refusal_ = base::Clock::now();
  throw Failure(Code::kResourceExhausted, why);
}

void Admission::Publish() {
  recorder_.Set(metrics::kGatewayBytes, {}, static_cast<double>(bytes_));
  recorder_.Set(metrics::kGatewayInFlight, {}, requests_);
}

Admission::Claim::Claim(Admission& admission, Room room, std::uint64_t bytes,
                        std::function<void()> on_granted)
    : admission_(admission.shared_from_this()),
      room_(room),
      bytes_(bytes),
      on_granted_(std::move(on_granted)) {
  const base::MutexLock lock(admission.mutex_);
  std::list<Claim*>& waiting = admission.queues_[room].waiting;
  if (waiting.empty() && admission.Fits(*this)) {
    admission.Grant(*this);
  } else {
    place_ = waiting.insert(waiting.end(), this);
  }
}

Admission::Claim::~Claim() {
  Admission& all = *admission_;
  const base::MutexLock lock(all.mutex_);
  Queue& queue = all.queues_[room_];
  if (granted_) {
    --queue.holders;
    queue.bytes -= bytes_;
  } else {
    queue.waiting.erase(place_);
  }
  all.GrantWaiting();
}

Failure Admission::Claim::Refusal() const {
  const Admission& all = *admission_;
  const base::MutexLock lock(all.mutex_);
  const Queue& queue = all.queues_[room_];
  const std::array<std::string, 3> reasons = {
      fmt::format(
          "{} other requests are still arriving, and gateway.max_bytes has room for no more",
          queue.holders),
      fmt::format("{} streams are open, and each sets gateway.max_message ({}) aside. Lower that, "
                  "or raise gateway.max_bytes ({})",
                  queue.holders, base::FormatBytes(all.limits_.max_message),
                  base::FormatBytes(all.limits_.max_bytes)),
      fmt::format("other inputs hold {}, and may have half of the gateway's arena.max",
                  base::FormatBytes(queue.bytes))};
  return {Code::kResourceExhausted, reasons.at(room_)};
}

Admission::RequestReservation::RequestReservation(Admission& admission) : admission_(admission) {
  const base::MutexLock lock(admission.mutex_);
  if (admission.closed_) throw Failure(Code::kUnavailable, "this gateway is stopping");
  if (admission.requests_ == admission.limits_.max_requests) {
    admission.Refuse(fmt::format("{} requests are in flight, which is gateway.max_requests",
                                 admission.requests_));
  }
  ++admission.requests_;
  admission.Publish();
}

Admission::RequestReservation::~RequestReservation() {
  const base::MutexLock lock(admission_.mutex_);
  --admission_.requests_;
  admission_.bytes_ -= bytes_;
  admission_.Publish();
  admission_.GrantWaiting();
}

void Admission::RequestReservation::Charge(std::uint64_t bytes) {
  Admission& all = admission_;
  const std::uint64_t limit = all.limits_.max_bytes;
  if (bytes > limit - bytes_) {
    throw Failure(Code::kResourceExhausted,
                  fmt::format("the request takes {}, and gateway.max_bytes is {}",
                              base::FormatBytes(bytes_ + bytes), base::FormatBytes(limit)));
  }
  const base::MutexLock lock(all.mutex_);
  if (const std::uint64_t used = all.Used(); used + bytes > limit) {
    all.Refuse(fmt::format("{} more would pass gateway.max_bytes: {} of {} are in flight",
                           base::FormatBytes(bytes), base::FormatBytes(used),
                           base::FormatBytes(limit)));
  }
  bytes_ += bytes;
  all.bytes_ += bytes;
  all.Publish();
}

void Admission::RequestReservation::Refund(std::uint64_t bytes) {
  bytes_ -= bytes;
  admission_.Refund(bytes);
}

std::shared_ptr<void> Admission::RequestReservation::Detach(std::uint64_t bytes) {
  bytes_ -= bytes;
  return {&admission_,
          [all = admission_.shared_from_this(), bytes](Admission*) { all->Refund(bytes); }};
}

void Admission::Refund(std::uint64_t bytes) {
  const base::MutexLock lock(mutex_);
  bytes_ -= bytes;
  Publish();
  GrantWaiting();
}

}  // namespace tensorferry::gateway
