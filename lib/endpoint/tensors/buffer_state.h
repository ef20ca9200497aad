#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "endpoint/tensors/views.h"
#include "memory/staging.h"
#include "memory/views/inheritable.h"
#include "memory/views/private_view.h"
#include "protocol/messages.h"

namespace tensorferry::internal {

// What lies behind a Buffer. It keeps the views that callers can write apart from the bytes that
// receivers read. Thread-safe.
struct BufferState : std::enable_shared_from_this<BufferState> {
  // `room` is null if there are no elements.
  static std::shared_ptr<BufferState> Make(protocol::PeerId owner, DType dtype,
                                           std::vector<std::int64_t> shape,
                                           std::shared_ptr<memory::Slot> room);

  // False if it has been sent before.
  bool MarkSent();
  void MarkUnsent();
  bool sent() const { return phase_ != Phase::kUnsent; }
  // After MarkSent: whether receivers may read the slot itself, since no writable view is left.
  bool CanLend() const { return phase_ == Phase::kSentInPlace; }

  // Where callers find the bytes now.
  std::byte* Data();
  HostView View();

  protocol::PeerId owner = 0;
  DType dtype;
  std::vector<std::int64_t> shape;
  std::shared_ptr<memory::Slot> slot;

 private:
  enum class Phase : std::uint8_t { kUnsent, kSentInPlace, kSentByCopy };

  std::atomic<Phase> phase_{Phase::kUnsent};
  std::atomic<std::uint64_t> writable_views_{0};
  // What callers see once it is sent in place. A send that fails leaves its view in the list, where
  // a caller may still point into it. Both are guarded by base::ForkGuard.
  const memory::PrivateView* private_view_ = nullptr;
  std::vector<std::unique_ptr<memory::PrivateView>> private_views_;
  std::optional<memory::Inheritable> inheritable_;
};

}  // namespace tensorferry::internal
