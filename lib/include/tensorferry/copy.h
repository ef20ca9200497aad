#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "tensorferry/config.h"
#include "tensorferry/error.h"
#include "tensorferry/export.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

namespace device {
class Completion;
}  // namespace device

// A copy that may still be running on a GPU. Dropping it is safe: what the copy reads is held until
// it ends, and a failure that nobody has seen is logged.
class TENSORFERRY_API Copy {
 public:
  bool done() const;

  // Returns once the bytes have arrived, or throws the failure. Unset, it waits for as long as that
  // takes. A Timeout leaves the copy under way.
  void Wait(std::optional<Duration> timeout = {}) const;

  // Calls `callback` once, with the failure if there is one: at once if done, and otherwise on a
  // thread that the library keeps for callbacks.
  void OnDone(std::function<void(const std::optional<Error>&)> callback) const;

 private:
  friend struct internal::Access;
  Copy() = default;

  std::shared_ptr<device::Completion> completion_;  // Null if no GPU took part.
};

// Copies within this process, as Tensor::CopyTo does: from host to host, to a GPU or from one. A
// host target may be written until the copy is done, so a copy to one that has begun reports even a
// Timeout through the Copy. Memory under a Pin is reached directly.
TENSORFERRY_API Copy CopyTensor(const TensorRef& from, const TensorOut& to,
                                std::optional<Duration> timeout = {});

}  // namespace tensorferry
