#include "device/cuda/copier.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace tensorferry::device {

Copier::Copier(std::shared_ptr<Lane> lane, std::shared_ptr<Completion> completion,
               const Waiting& waiting)
    : lane_(std::move(lane)), completion_(std::move(completion)), waiting_(waiting) {
  completion_->AddPart();
}

Copier::~Copier() { HandOver(true); }

// Gives the lane's thread the bounce buffer and the use of the registration, to let go when the
// copies so far have ended.
void Copier::HandOver(bool is_last) {
  lane_->After([completion = completion_, is_last,
                pending = is_last ? std::move(pending_) : nullptr,
                use = std::exchange(window_, {}).use, bounce = std::exchange(bounce_, nullptr),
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

void Copier::Look(const std::byte* host) {
  if (window_.Covers(host)) return;
  if (window_.use) HandOver(false);
  window_ = memory::Pinner::Get().Use(host);
}

void Copier::Queue(Direction direction, std::byte* host, CUdeviceptr device, std::uint64_t size) {
  pending_->Include({host, size});
  while (size > 0) {
    Look(host);
    const auto into_window = static_cast<std::uint64_t>(host - window_.begin);
    std::uint64_t part = std::min(size, window_.size - into_window);
    if (window_.use && !(window_.read_only && direction == Direction::kToHost)) {
      Issue(direction, window_.registered + into_window, device, part);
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

void Copier::Upload(const void* host, CUdeviceptr device, std::uint64_t size) {
  auto* const bytes = static_cast<std::byte*>(const_cast<void*>(host));
  for (std::uint64_t done = 0; done < size;) {
    done += Bounce(Direction::kToDevice, bytes + done, device + done, size - done);
  }
}

void Copier::Issue(Direction direction, std::byte* host, CUdeviceptr device,
                   std::uint64_t size) const {
  if (direction == Direction::kToHost) {
    TF_CUDA_CHECK(lane_->context(), cuMemcpyDtoHAsync, host, device, size, lane_->stream());
  } else {
    TF_CUDA_CHECK(lane_->context(), cuMemcpyHtoDAsync, device, host, size, lane_->stream());
  }
}

std::uint64_t Copier::Bounce(Direction direction, std::byte* host, CUdeviceptr device,
                             std::uint64_t size) {
  if (!bounce_) {
    bounce_ = lane_->TakeBounce(waiting_);
    bounce_used_ = 0;
  }
  std::byte* const room = bounce_.get() + bounce_used_;
  size = std::min(size, Lane::kBounceBytes - bounce_used_);
  if (direction == Direction::kToDevice) std::memcpy(room, host, size);
  Issue(direction, room, device, size);
  if (direction == Direction::kToHost) pieces_.push_back({room, host, size});
  bounce_used_ += size;
  if (bounce_used_ == Lane::kBounceBytes) HandOver(false);
  return size;
}

}  // namespace tensorferry::device
