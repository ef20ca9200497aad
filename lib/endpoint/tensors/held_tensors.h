#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "tensorferry/endpoint.h"

namespace tensorferry::internal {

// A message's tensors, staged before it is known who gets them. They can be sent with no further
// copy, and sent again for as long as no receiver has written to them. With a device arena, those
// on a GPU wait there, and each send copies them from it.
class HeldTensors {
 public:
  HeldTensors() = default;
  // Does to the caller's memory and Buffers what a blocking Send does, and throws as that would.
  // `on_wait` may throw, to end a wait for room.
  HeldTensors(const Endpoint& endpoint, TensorList tensors, Duration timeout,
              std::function<void()> on_wait);

  // Call this before it goes to several receivers at once. None of them can then write to it.
  void Share() const;
  bool contains(std::string_view name) const;
  // For one send.
  std::vector<TensorRef> Refs() const;
  std::uint64_t nbytes() const { return nbytes_; }  // Tied tensors each count.

 private:
  std::vector<TensorRef> tensors_;
  std::uint64_t nbytes_ = 0;
};

}  // namespace tensorferry::internal
