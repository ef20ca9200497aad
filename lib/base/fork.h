#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

// A forked child cannot use what it inherits from the library: descriptors are closed, mappings
// fault, and destructors do nothing. Otherwise a child would keep a dead parent's locks and sockets
// alive, or release memory that the parent is still reading.
namespace tensorferry::base {

// Differs between a process and each of its ancestors.
std::uint32_t ForkGeneration();
// The same, once that has been called.
extern std::atomic<std::uint32_t> fork_generation;

// Remembers the process that made it.
class ForkStamp {
 public:
  bool inherited() const { return generation_ != fork_generation.load(std::memory_order_relaxed); }

 private:
  std::uint32_t generation_ = ForkGeneration();
};

// Makes fork() wait, so that opening or closing something and recording it are one step. Guards may
// nest. Never block, or take another lock, while holding one.
class ForkGuard {
 public:
  ForkGuard();
  ~ForkGuard();
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;

  void AddDescriptor(int fd) const;
  void RemoveDescriptor(int fd) const;
  void AddMapping(void* address, std::size_t size) const;
  void RemoveMapping(void* address) const;
};

// Like std::make_shared, but a forked child never destroys its copy, whose locks may be held by
// threads that the child does not have.
template <typename T, typename... Args>
std::shared_ptr<T> MakeProcessBound(Args&&... args) {
  return {new T(std::forward<Args>(args)...), [fork_stamp = ForkStamp()](T* object) {
            if (!fork_stamp.inherited()) delete object;
          }};
}

// The process's one T, never destroyed. A forked child gets a fresh one. Threads that race to be
// first may each construct one, and all but one are discarded.
template <typename T>
T& PerProcess() {
  struct Holder {
    Holder* parents = nullptr;  // Keeps the inherited one reachable, for leak checkers.
    ForkStamp fork_stamp;
    T value;
  };
  static std::atomic<Holder*> current{nullptr};
  Holder* seen = current.load();
  if (seen != nullptr && !seen->fork_stamp.inherited()) return seen->value;
  auto fresh = std::make_unique<Holder>();
  fresh->parents = seen;
  return current.compare_exchange_strong(seen, fresh.get()) ? fresh.release()->value : seen->value;
}

}  // namespace tensorferry::base
