#include "device/cuda/range_copier.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "device/device_segment.h"

namespace tensorferry::device {

namespace {

// Small enough that the network starts early, and large enough that the GPU's link stays full.
constexpr std::uint64_t kReportedBytes = 4 * kMiB;

// Memory that the application has pinned through CUDA itself, as torch's pin_memory does.
std::optional<memory::HostSpan> PinnedElsewhere(const Context& context, std::byte* host) {
  unsigned type = 0;
  CUdeviceptr start = 0;
  std::size_t size = 0;
  std::array attributes = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                           CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  std::array<void*, 3> answers = {&type, &start, &size};
  const auto address = reinterpret_cast<CUdeviceptr>(host);
  if (context.driver().call_cuPointerGetAttributes(attributes.size(), attributes.data(),
                                                   answers.data(), address) != CUDA_SUCCESS ||
      type != CU_MEMORYTYPE_HOST || address - start >= size) {
    return std::nullopt;
  }
  return memory::HostSpan{.begin = host, .size = size - (address - start), .registered = host};
}

}  // namespace

RangeCopier::RangeCopier(std::shared_ptr<SideStream> side, Direction direction,
                         std::shared_ptr<Completion> completion, const WaitLimit& waiting)
    : side_(std::move(side)),
      direction_(direction),
      completion_(std::move(completion)),
      waiting_(waiting),
      shown_(std::make_shared<NvtxRange>(direction == Direction::kToHost
                                             ? "tensorferry: copy from GPU"
                                             : "tensorferry: copy to GPU")) {
  completion_->AddPart();
}

RangeCopier::~RangeCopier() { ReleaseWhenCopied(true); }

// Passes the bounce buffer and the use of the registration to the side stream's thread, which
// releases them when the copies queued so far have ended.
void RangeCopier::ReleaseWhenCopied(bool is_last) {
  reported_to_ = queued_to_;
  side_->After([completion = completion_, is_last, reached = queued_to_,
                pending = is_last ? std::move(pending_) : nullptr,
                shown = is_last ? std::move(shown_) : nullptr, use = std::exchange(span_, {}).use,
                bounce = std::exchange(bounce_, nullptr),
                pieces = std::exchange(pieces_, {})](const std::optional<Error>& failure) mutable {
    if (failure) {
      completion->Fail(*failure);
    } else {
      for (const Piece& piece : pieces) std::memcpy(piece.to, piece.from, piece.size);
    }
    bounce = nullptr;
    use = nullptr;
    pending = nullptr;
    shown = nullptr;
    if (is_last) return completion->EndPart();
    if (reached > 0) completion->Reach(reached);
  });
}

void RangeCopier::FindSpan(std::byte* host) {
  if (span_.Covers(host)) return;
  if (span_.use) ReleaseWhenCopied(false);
  span_ = memory::Pinner::Get().SpanAt(host);
  if (span_.is_ours) return;
  const auto pinned = PinnedElsewhere(side_->context(), host);
  if (!pinned) return;
  // If our pins have changed meanwhile, the registration may be one of them, which could end.
  const memory::HostSpan again = memory::Pinner::Get().SpanAt(host);
  span_ = again.version == span_.version ? *pinned : again;
}

void RangeCopier::Queue(std::byte* host, CUdeviceptr device, std::uint64_t size) {
  if (DeviceSegment::Containing(host)) {
    const auto block = reinterpret_cast<CUdeviceptr>(host);
    const bool packs = direction_ == Direction::kToHost;
    TF_CUDA_CHECK(side_->context(), cuMemcpyDtoDAsync, packs ? block : device,
                  packs ? device : block, size, side_->stream());
    return;
  }
  pending_->Include({host, size});
  while (size > 0) {
    FindSpan(host);
    const auto into_span = static_cast<std::uint64_t>(host - span_.begin);
    std::uint64_t part = std::min(size, span_.size - into_span);
    if (block_ != nullptr) part = std::min(part, kReportedBytes);
    if (span_.registered != nullptr && !(span_.read_only && direction_ == Direction::kToHost)) {
      Issue(direction_, span_.registered + into_span, device, part);
      ProcessTraffic().direct_bytes += part;
    } else {
      part = Bounce(direction_, host, device, part);
      ProcessTraffic().bounced_bytes += part;
    }
    host += part;
    device += part;
    size -= part;
    if (block_ == nullptr) continue;
    queued_to_ = host - block_;
    if (queued_to_ - reported_to_ >= kReportedBytes) ReleaseWhenCopied(false);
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
