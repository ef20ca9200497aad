#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

// The system calls behind pinning. Every range is whole pages.
namespace tensorferry::memory {

using Pages = std::span<std::byte>;

// The pages that `range` touches.
Pages Widen(std::span<const std::byte> range);

enum class Fault : std::uint8_t {
  kWrite,
  kRead,
  // Map only what is in memory. For a peer's segment, which it may retire at any moment: to fault a
  // hole would allocate it again.
  kResident,
};

// Faults pages in, on several threads if they are many. False if any was left out, or `abandon`
// became true.
bool Prefault(Pages pages, Fault fault, const std::atomic<bool>* abandon = nullptr);

// What Prefault does where the kernel lacks MADV_POPULATE_*. It changes no byte.
void Touch(Pages pages, Fault fault);

// Locks pages as they are faulted in. Returns 0, or the errno with nothing left locked.
int Lock(Pages pages);
void Unlock(Pages pages);

// Why Lock gave `error`, with the fix if there is one.
std::string ExplainLockError(Pages pages, int error);

}  // namespace tensorferry::memory
