#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "tensorferry/export.h"

namespace tensorferry {

// Keeps memory of the caller's locked, faulted in and registered with CUDA, as far as the system
// grants that. It must not outlive the memory. Pins may overlap. docs/gpu.md has the details.
class TENSORFERRY_API Pin {
 public:
  // Locks the pages of `range`, and throws InvalidArgument if any of them cannot be read. A
  // refusal is no error. `cuda_device` starts registration, as the `cuda.device` setting does.
  explicit Pin(std::span<const std::byte> range, std::optional<int> cuda_device = {});
  Pin(Pin&& other) noexcept;
  Pin& operator=(Pin&& other) noexcept;
  // Waits for the library's copies that rely on the registration. Others may still be running.
  ~Pin();

  // Each is true only of the whole range.
  bool locked() const;
  bool registered() const;
  // Why either is false. Empty if both are true.
  std::string reason() const;

 private:
  struct Parts;

  std::unique_ptr<Parts> parts_;
};

}  // namespace tensorferry
