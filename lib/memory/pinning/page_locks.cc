#include "memory/pinning/page_locks.h"

#include <algorithm>

namespace tensorferry::memory {

std::vector<Pages> PageLocks::Uncovered(Pages pages) const {
  std::vector<Pages> parts;
  std::byte* at = pages.data();
  std::byte* const last = at + pages.size();
  for (const auto& [begin, end] : ends_by_begin_) {
    if (begin >= last) break;
    if (begin > at) parts.emplace_back(at, begin);
    at = std::max(at, end);
  }
  if (at < last) parts.emplace_back(at, last);
  return parts;
}

int PageLocks::Add(Pages pages) {
  const std::vector<Pages> parts = Uncovered(pages);
  for (auto part = parts.begin(); part != parts.end(); ++part) {
    if (const int error = Lock(*part); error != 0) {
      std::for_each(parts.begin(), part, Unlock);
      return error;
    }
  }
  for (const Pages part : parts) bytes_ += part.size();
  ends_by_begin_.emplace(pages.data(), pages.data() + pages.size());
  return 0;
}

void PageLocks::Remove(Pages pages) {
  auto entry = ends_by_begin_.lower_bound(pages.data());
  while (entry->second != pages.data() + pages.size()) ++entry;
  ends_by_begin_.erase(entry);
  for (const Pages part : Uncovered(pages)) {
    Unlock(part);
    bytes_ -= part.size();
  }
}

}  // namespace tensorferry::memory
