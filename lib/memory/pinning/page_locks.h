#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "memory/pinning/pages.h"

namespace tensorferry::memory {

// mlock with counts, since the kernel's locks do not nest. Not thread-safe.
class PageLocks {
 public:
  // Returns 0, or the errno with nothing changed.
  int Add(Pages pages);
  // Takes what one Add was given.
  void Remove(Pages pages);

  std::uint64_t bytes() const { return bytes_; }

 private:
  // The parts that no range in the table covers.
  std::vector<Pages> Uncovered(Pages pages) const;

  std::multimap<std::byte*, std::byte*> ends_by_begin_;
  std::uint64_t bytes_ = 0;
};

}  // namespace tensorferry::memory
