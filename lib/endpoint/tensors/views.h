#pragma once

#include <cstddef>
#include <memory>

#include "tensorferry/tensor.h"

// For bindings whose arrays can be written whatever their flags say, as torch's can.
namespace tensorferry::internal {

struct HostView {
  std::byte* data = nullptr;
  bool writable = false;
  std::shared_ptr<const void> keep;  // Hold it for as long as `data` can be used.
};

// A write through the view of a tensor that is not writable reaches only the other views of the
// same Message.
HostView ViewOf(const Tensor& tensor);

// While a writable view lives, a send copies the buffer. A write through a view that was made after
// the send does not reach the receiver.
HostView ViewOf(const Buffer& buffer);

// Whether it has not been sent.
bool IsWritable(const Buffer& buffer);

}  // namespace tensorferry::internal
