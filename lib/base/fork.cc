#include "base/fork.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <mutex>
#include <unordered_map>
#include <unordered_set>

namespace tensorferry::base {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_set<int> descriptors;
  std::unordered_map<void*, std::size_t> mappings;
};

std::atomic<std::uint32_t> generation{0};
thread_local int guard_depth = 0;

Registry& TheRegistry();

void Disinherit() {
  Registry& registry = TheRegistry();
  for (const auto& [address, size] : registry.mappings) {
    // The mappings are MADV_DONTFORK. Covering the holes stops other memory from landing there.
    static_cast<void>(::mmap(address, size, PROT_NONE,
                             MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  }
  for (const int fd : registry.descriptors) ::close(fd);
  registry.mappings.clear();
  registry.descriptors.clear();
  ++generation;
  registry.mutex.unlock();
}

Registry& TheRegistry() {
  static Registry* const registry = [] {
    ::pthread_atfork([] { TheRegistry().mutex.lock(); }, [] { TheRegistry().mutex.unlock(); },
                     Disinherit);
    return new Registry;
  }();
  return *registry;
}

}  // namespace

std::uint32_t ForkGeneration() {
  TheRegistry();  // Forks are counted from the first time that anyone asks.
  return generation.load(std::memory_order_relaxed);
}

ForkGuard::ForkGuard() {
  if (guard_depth++ == 0) TheRegistry().mutex.lock();
}

ForkGuard::~ForkGuard() {
  if (--guard_depth == 0) TheRegistry().mutex.unlock();
}

void ForkGuard::AddDescriptor(int fd) const { TheRegistry().descriptors.insert(fd); }

void ForkGuard::RemoveDescriptor(int fd) const { TheRegistry().descriptors.erase(fd); }

void ForkGuard::AddMapping(void* address, std::size_t size) const {
  TheRegistry().mappings[address] = size;
}

void ForkGuard::RemoveMapping(void* address) const { TheRegistry().mappings.erase(address); }

}  // namespace tensorferry::base
