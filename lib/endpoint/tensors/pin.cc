#include "tensorferry/pin.h"

#include <algorithm>
#include <deque>

#include "device/registration.h"
#include "memory/pinning/pending_copy.h"
#include "memory/pinning/pinner.h"
#include "memory/pinning/protection.h"

namespace tensorferry {

struct Pin::Parts {
  explicit Parts(std::span<const std::byte> bytes) : range(bytes) {}
  // The caller may free the memory next, even if none of it could be pinned.
  ~Parts() {
    if (!fork_stamp.inherited()) memory::PendingCopy::AwaitAll(range);
  }
  Parts(const Parts&) = delete;
  Parts& operator=(const Parts&) = delete;

  bool All(bool (memory::PinnedRange::*is)() const) const {
    return !pins.empty() && !fork_stamp.inherited() && std::ranges::all_of(pins, is);
  }

  std::span<const std::byte> range;
  std::deque<memory::PinnedRange> pins;
  std::string refusal;
  base::ForkStamp fork_stamp;
};

// Each page is pinned as its protection says. Registered read-only, a page that the caller then
// wrote could be replaced under the GPU, which would go on reading the old one.
Pin::Pin(std::span<const std::byte> range, std::optional<int> cuda_device)
    : parts_(std::make_unique<Parts>(range)) {
  const std::vector<memory::ProtectionRange> stretches =
      memory::SplitByProtection(memory::Widen(range));
  if (cuda_device) device::StartRegistration(*cuda_device);
  if (stretches.empty()) parts_->refusal = "the range is empty";
  for (const memory::ProtectionRange& stretch : stretches) {
    const std::byte* const begin = std::max<const std::byte*>(stretch.pages.data(), range.data());
    const std::byte* const end = std::min<const std::byte*>(
        stretch.pages.data() + stretch.pages.size(), range.data() + range.size());
    const memory::PinnedRange& pin = parts_->pins.emplace_back(
        memory::PinRequest{.range = {begin, end}, .read_only = !stretch.writable});
    if (!pin.refusal().empty()) parts_->refusal = pin.refusal();
    if (pin.registration_refused()) {
      parts_->pins.clear();
      break;
    }
  }
}

Pin::Pin(Pin&& other) noexcept = default;
Pin& Pin::operator=(Pin&& other) noexcept = default;
Pin::~Pin() = default;

bool Pin::locked() const { return parts_ && parts_->All(&memory::PinnedRange::locked); }

bool Pin::registered() const { return parts_ && parts_->All(&memory::PinnedRange::registered); }

std::string Pin::reason() const {
  if (!parts_) return "this pin has been moved from";
  if (parts_->fork_stamp.inherited()) return "this pin belongs to the parent process";
  if (locked() && registered()) return {};
  if (registered() || parts_->pins.empty()) return parts_->refusal;
  std::string why = device::WhyNotRegistering();
  if (why.empty()) why = "its pages could not all be faulted in, or CUDA refused to register them";
  return parts_->refusal.empty() ? why : parts_->refusal + "; and " + why;
}

}  // namespace tensorferry
