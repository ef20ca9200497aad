#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

namespace tensorferry::memory {

// Makes host memory reachable by a device's copy engines. Calls come one at a time, on any thread.
class Registrar {
 public:
  virtual ~Registrar() = default;

  // Returns why not, if it is refused. No two registered ranges overlap.
  virtual std::optional<std::string> Register(std::span<std::byte> bytes, bool read_only) = 0;

  // Takes exactly what one Register was given.
  virtual void Unregister(std::span<std::byte> bytes) = 0;
};

// Registers a segment with something besides the GPU, until its result is dropped. It must not
// throw.
using OnPinned = std::function<std::shared_ptr<void>(std::span<std::byte> segment)>;

}  // namespace tensorferry::memory
