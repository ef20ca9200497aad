#include "gateway/admission.h"

#include <fmt/core.h>

#include "base/text.h"
#include "gateway/waiting.h"
#include "metrics/families.h"
#include "pipeline/status.h"

namespace tensorferry::gateway {

using pipeline::Code;
using pipeline::Failure;

Admission::Admission(const pipeline::GatewaySpec& limits, metrics::Recorder& recorder)
    : limits_(limits), recorder_(recorder) {
  const base::MutexLock lock(mutex_);
  Publish();
}

void Admission::Close() {
  const base::MutexLock lock(mutex_);
  closed_ = true;
}

bool Admission::closed() const {
  const base::MutexLock lock(mutex_);
  return closed_;
}

std::uint32_t Admission::requests() const {
  const base::MutexLock lock(mutex_);
  return requests_;
}

std::uint64_t Admission::Used() const {
  return bytes_ + (std::max(readers_, 1U) + std::max(streams_, 1U) - 2) * limits_.max_message;
}

Admission::StreamReservation::StreamReservation(Admission& admission, base::Time until)
    : admission_(admission) {
  const pipeline::GatewaySpec& limits = admission.limits_;
  base::MutexLock lock(admission.mutex_);
  const auto has_room = [&]() TF_REQUIRES(admission.mutex_) {
    return admission.streams_ == 0 ||
           ((admission.streams_ + 1) * limits.max_message <= limits.max_bytes / 4 * 3 &&
            admission.Used() + limits.max_message <= limits.max_bytes);
  };
  if (!Await(admission.freed_, lock, until, has_room)) {
    throw Failure(Code::kResourceExhausted,
                  fmt::format("{} streams are open, and each sets gateway.max_message ({}) aside. "
                              "Lower that, or raise gateway.max_bytes ({})",
                              admission.streams_, base::FormatBytes(limits.max_message),
                              base::FormatBytes(limits.max_bytes)));
  }
  ++admission.streams_;
}

Admission::StreamReservation::~StreamReservation() {
  const base::MutexLock lock(admission_.mutex_);
  --admission_.streams_;
  admission_.freed_.notify_all();
}

void Admission::Publish() {
  recorder_.Set(metrics::kGatewayInFlight, {}, requests_);
  recorder_.Set(metrics::kGatewayBytes, {}, static_cast<double>(bytes_));
}

Admission::RequestReservation::RequestReservation(Admission& admission) : admission_(admission) {
  const base::MutexLock lock(admission.mutex_);
  if (admission.closed_) throw Failure(Code::kUnavailable, "this gateway is stopping");
  if (admission.requests_ == admission.limits_.max_requests) {
    throw Failure(Code::kResourceExhausted,
                  fmt::format("{} requests are in flight, which is gateway.max_requests",
                              admission.requests_));
  }
  ++admission.requests_;
  admission.Publish();
}

Admission::RequestReservation::~RequestReservation() {
  EndRead();
  const base::MutexLock lock(admission_.mutex_);
  --admission_.requests_;
  admission_.bytes_ -= bytes_;
  admission_.Publish();
  admission_.freed_.notify_all();
}

void Admission::RequestReservation::BeginRead(base::Time until) {
  Admission& all = admission_;
  base::MutexLock lock(all.mutex_);
  // There must be room for this message, and for every reader's copy of its message in the arena.
  const auto has_room = [&]() TF_REQUIRES(all.mutex_) {
    return all.readers_ == 0 ||
           all.Used() + (all.readers_ + 2) * all.limits_.max_message <= all.limits_.max_bytes;
  };
  ++all.waiting_;
  const bool admitted = Await(all.freed_, lock, until, has_room);
  --all.waiting_;
  if (!admitted) {
    throw Failure(
        Code::kResourceExhausted,
        fmt::format(
            "{} other requests are still arriving, and gateway.max_bytes has room for no more",
            all.readers_));
  }
  ++all.readers_;
  reading_ = true;
}

void Admission::RequestReservation::EndRead() {
  if (!std::exchange(reading_, false)) return;
  const base::MutexLock lock(admission_.mutex_);
  --admission_.readers_;
  admission_.freed_.notify_all();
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
  const std::uint64_t used = all.Used();
  if (used + bytes > limit) {
    throw Failure(
        Code::kResourceExhausted,
        fmt::format("{} more would pass gateway.max_bytes: {} of {} are in flight",
                    base::FormatBytes(bytes), base::FormatBytes(used), base::FormatBytes(limit)));
  }
  bytes_ += bytes;
  all.bytes_ += bytes;
  all.Publish();
}

}  // namespace tensorferry::gateway
