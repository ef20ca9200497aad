#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>

#include "base/mutex.h"
#include "memory/pinning/use_count.h"

namespace tensorferry::memory {

// Host memory up to the next edge of a registration. One device copy may not cross such an edge.
struct HostSpan {
  bool Covers(const std::byte* address) const {
    return address >= begin && static_cast<std::uint64_t>(address - begin) < size;
  }

  const std::byte* begin = nullptr;
  std::uint64_t size = 0;
  // The same bytes where they are registered, or null. For a segment it is a second mapping, so
  // that callers' own copies from their views are never asynchronous.
  std::byte* registered = nullptr;
  bool read_only = false;
  bool is_ours = false;       // The Pinner has it, though its registration may be changing.
  std::shared_ptr<void> use;  // Keeps a registration of ours from ending.
  std::uint64_t version = 0;  // Of the table. It grows with each change.
};

// What copies need to know of the Pinner's work. It has a lock of its own, under which nothing
// slow is done, so that a copy never waits for a registration. Thread-safe.
class SpanTable {
 public:
  struct Entry {
    std::size_t size = 0;
    std::byte* registered = nullptr;
    bool read_only = false;
    std::shared_ptr<UseCount> uses;
  };

  void Set(const std::byte* begin, Entry entry);
  // Those that begin within `bytes`.
  void Erase(std::span<const std::byte> bytes);
  HostSpan At(const std::byte* address) const;

 private:
  mutable base::Mutex mutex_;
  std::map<const std::byte*, Entry> entries_ TF_GUARDED_BY(mutex_);
  std::uint64_t version_ TF_GUARDED_BY(mutex_) = 0;
};

}  // namespace tensorferry::memory
