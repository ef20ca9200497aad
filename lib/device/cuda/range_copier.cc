#include "device/cuda/range_copier.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace tensorferry::device {

RangeCopier::RangeCopier(std::shared_ptr<SideStream> side, std::shared_ptr<Completion> completion,
                         const WaitLimit& waiting)
    : side_(std::move(side)), completion_(std::move(completion)), waiting_(waiting) {
  completion_->AddPart();
}

RangeCopier::~RangeCopier() { ReleaseWhenCopied(true); }

// Passes the bounce buffer and the use of the registration to the side stream's thread, which
// releases them when the copies queued so far have ended.
void RangeCopier::ReleaseWhenCopied(bool is_last) {
  side_->After([completion = completion_, is_last,
                pending = is_last ? std::move(pending_) : nullptr,
                use = std::exchange(span_, {}).use, bounce = std::exchange(bounce_, nullptr),
                pieces = std::exchange(pieces_, {})](const std::optional<Error>& failure) mutable {
    if (failure) {
      completion->Fail(*failure);
    } else {
      for (const Piece& piece : pieces) std::memcpy(piece.to, piece.from, piece.size);
    }
    bounce = nullptr;
    use = nullptr;
    pending = nullptr;
    if (is_last) completion->EndPart();
  });
}

void RangeCopier::FindSpan(const std::byte* host) {
  if (span_.Covers(host)) return;
  if (span_.use) ReleaseWhenCopied(false);
  span_ = memory::Pinner::Get().SpanAt(host);
}

void RangeCopier::Queue(Direction direction, std::byte* host, CUdeviceptr device,
                        std::uint64_t size) {
  pending_->Include({host, size});
  while (size > 0) {
    FindSpan(host);
    const auto into_span = static_cast<std::uint64_t>(host - span_.begin);
    std::uint64_t part = std::min(size, span_.size - into_span);
    if (span_.use && !(span_.read_only && direction == Direction::kToHost)) {
      Issue(direction, span_.registered + into_span, device, part);
      ProcessTraffic().direct_bytes += part;
    } else {
      part = Bounce(direction, host, device, part);
      ProcessTraffic().bounced_bytes += part;
    }
    host += part;
    device += part;
    size -= part;
  }
}

void RangeCopier::Upload(const void* host, CUdeviceptr device, std::uint64_t size) {
  auto* const bytes = static_cast<std::byte*>(const_cast<void*>(host));
  for (std::uint64_t done = 0; done < size;) {
    done += Bounce(Direction::kToDevice, bytes + done, device + done, size - done);
  }
}

void RangeCopier::Issue(Direction direction, std::byte* host, CUdeviceptr device,
                        std::uint64_t size) const {
  if (direction == Direction::kToHost) {
    TF_CUDA_CHECK(side_->context(), cuMemcpyDtoHAsync, host, device, size, side_->stream());
  } else {
    TF_CUDA_CHECK(side_->context(), cuMemcpyHtoDAsync, device, host, size, side_->stream());
  }
}

std::uint64_t RangeCopier::Bounce(Direction direction, std::byte* host, CUdeviceptr device,
                                  std::uint64_t size) {
  if (!bounce_) {
    bounce_ = side_->AcquireBounce(waiting_);
    bounce_used_ = 0;
  }
  std::byte* const room = bounce_.get() + bounce_used_;
  size = std::min(size, SideStream::kBounceBytes - bounce_used_);
  if (direction == Direction::kToDevice) std::memcpy(room, host, size);
  Issue(direction, room, device, size);
  if (direction == Direction::kToHost) pieces_.push_back({room, host, size});
  bounce_used_ += size;
  if (bounce_used_ == SideStream::kBounceBytes) ReleaseWhenCopied(false);
  return size;
}

}  // namespace tensorferry::device
