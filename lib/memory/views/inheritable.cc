#include "memory/views/inheritable.h"

#include <pthread.h>

#include <atomic>
#include <new>
#include <optional>
#include <utility>

#include "base/log.h"
#include "base/mutex.h"
#include "io/background_queue.h"
#include "memory/arena/segment.h"
#include "memory/heap.h"

namespace tensorferry::memory {
namespace {

struct ForkWarnings {
  io::BackgroundQueue queue{"tf-fork"};
};

}  // namespace

// Its lock is held from before a fork until after it.
class Inheritable::Registry {
 public:
  // The fork handlers of base/fork.h were registered earlier, when a ForkStamp was made. So in the
  // child they run first, and have reserved the addresses of the mappings that it did not inherit.
  static Registry& Get() {
    static Registry* const registry = [] {
      // The analysis cannot follow a lock that one handler takes and another releases.
      ::pthread_atfork([]() TF_NO_THREAD_SAFETY_ANALYSIS { Get().BeforeFork(); },
                       []() TF_NO_THREAD_SAFETY_ANALYSIS { Get().InParent(); },
                       []() TF_NO_THREAD_SAFETY_ANALYSIS { Get().InChild(); });
      return new Registry;
    }();
    return *registry;
  }

  void Add(Inheritable& entry) {
    const base::MutexLock lock(mutex_);
    entry.index_ = entries_.size();
    entries_.push_back(&entry);
  }

  void Remove(const Inheritable& entry) {
    const base::MutexLock lock(mutex_);
    entries_.back()->index_ = entry.index_;
    entries_[entry.index_] = entries_.back();
    entries_.pop_back();
    for (const ForkCopy& snapshot : entry.snapshots_) copied_bytes -= snapshot.size();
  }

  static inline std::atomic<std::uint64_t> copied_bytes{0};

 private:
  void BeforeFork() TF_ACQUIRE(mutex_) {
    mutex_.lock();
    std::optional<std::uint64_t> headroom;
    refused_ = 0;
    for (Inheritable* entry : entries_) {
      if (entry->snapshots_.empty()) {
        if (!Copy(*entry, headroom)) ++refused_;
      } else if (entry->kind_ != Kind::kReadOnly) {
        for (ForkCopy& snapshot : entry->snapshots_) snapshot.Refresh();
      }
    }
  }

  // False if there is no memory for it.
  static bool Copy(Inheritable& entry, std::optional<std::uint64_t>& headroom) try {
    const ByteRanges ranges = entry.ranges_();
    if (ranges.empty()) return true;
    if (entry.kind_ != Kind::kMapped && Segment::Containing(ranges[0].data()) == nullptr)
      return true;
    std::uint64_t bytes = 0;
    for (const auto range : ranges) bytes += range.size();
    if (!headroom) headroom = HeadroomBesideHeap(MemoryLimits()).bytes;
    if (bytes > *headroom) return false;
    entry.snapshots_ = std::vector<ForkCopy>(ranges.begin(), ranges.end());
    *headroom -= bytes;
    copied_bytes += bytes;
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }

  void InParent() TF_RELEASE(mutex_) {
    const std::size_t refused = refused_;
    mutex_.unlock();
    if (refused == 0) return;
    // On another thread, because the fork may still hold the log's lock.
    base::PerProcess<ForkWarnings>().queue.Post([refused] {
      base::Log(LogLevel::kWarning,
                "this process has forked with too little free memory to copy {} of the messages "
                "and buffers that it holds. The child will fault if it reads them",
                refused);
    });
  }

  void InChild() TF_RELEASE(mutex_) {
    for (Inheritable* entry : entries_) {
      for (ForkCopy& snapshot : entry->snapshots_) snapshot.Install();
      entry->snapshots_.clear();
    }
    entries_.clear();
    copied_bytes = 0;
    mutex_.unlock();
  }

  base::Mutex mutex_;
  std::vector<Inheritable*> entries_ TF_GUARDED_BY(mutex_);
  std::size_t refused_ TF_GUARDED_BY(mutex_) = 0;
};

std::uint64_t Inheritable::CopiedBytes() { return Registry::copied_bytes; }

Inheritable::Inheritable(Kind kind, std::function<ByteRanges()> ranges)
    : kind_(kind), ranges_(std::move(ranges)) {
  Registry::Get().Add(*this);
}

Inheritable::~Inheritable() {
  if (!fork_stamp_.inherited()) Registry::Get().Remove(*this);
}

}  // namespace tensorferry::memory
