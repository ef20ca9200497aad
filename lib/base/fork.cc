#include "base/fork.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <unordered_map>
#include <unordered_set>

#include "base/mutex.h"

namespace tensorferry::base {

std::atomic<std::uint32_t> fork_generation{0};

namespace {

struct Registry {
  Mutex mutex;
  std::unordered_set<int> descriptors TF_GUARDED_BY(mutex);
  std::unordered_map<void*, std::size_t> mappings TF_GUARDED_BY(mutex);
};

thread_local int guard_depth = 0;

Registry& TheRegistry();

// The analysis cannot follow a lock that one fork handler takes and another releases, or that only
// the outermost ForkGuard takes.
void LockRegistry() TF_NO_THREAD_SAFETY_ANALYSIS { TheRegistry().mutex.lock(); }
void UnlockRegistry() TF_NO_THREAD_SAFETY_ANALYSIS { TheRegistry().mutex.unlock(); }

void ResetInChild() {
  Registry& registry = TheRegistry();
  registry.mutex.AssertHeld();
  for (const auto& [address, size] : registry.mappings) {
    // The mappings are MADV_DONTFORK. Covering the holes stops other memory from landing there.
    static_cast<void>(::mmap(address, size, PROT_NONE,
                             MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  }
  for (const int fd : registry.descriptors) ::close(fd);
  registry.mappings.clear();
  registry.descriptors.clear();
  ++fork_generation;
  UnlockRegistry();
}

Registry& TheRegistry() {
  static Registry* const registry = [] {
    ::pthread_atfork(LockRegistry, UnlockRegistry, ResetInChild);
    return new Registry;
  }();
  return *registry;
}

}  // namespace

std::uint32_t ForkGeneration() {
  TheRegistry();  // Forks are counted from the first time that anyone asks.
  return fork_generation.load(std::memory_order_relaxed);
}

ForkGuard::ForkGuard() {
  if (guard_depth++ == 0) LockRegistry();
}

ForkGuard::~ForkGuard() {
  if (--guard_depth == 0) UnlockRegistry();
}

void ForkGuard::AddDescriptor(int fd) const {
  Registry& registry = TheRegistry();
  registry.mutex.AssertHeld();
  registry.descriptors.insert(fd);
}

void ForkGuard::RemoveDescriptor(int fd) const {
  Registry& registry = TheRegistry();
  registry.mutex.AssertHeld();
  registry.descriptors.erase(fd);
}

void ForkGuard::AddMapping(void* address, std::size_t size) const {
  Registry& registry = TheRegistry();
  registry.mutex.AssertHeld();
  registry.mappings[address] = size;
}

void ForkGuard::RemoveMapping(void* address) const {
  Registry& registry = TheRegistry();
  registry.mutex.AssertHeld();
  registry.mappings.erase(address);
}

}  // namespace tensorferry::base
