#include "memory/heap.h"

#include <atomic>
#include <utility>

#include "base/fork.h"

namespace tensorferry::memory {
namespace {

struct ProcessHeap {
  std::atomic<std::uint64_t> used_bytes{0};
};

std::atomic<std::uint64_t>& ProcessBytes() { return base::PerProcess<ProcessHeap>().used_bytes; }

}  // namespace

Allowance HeadroomBesideHeap(const MemoryLimits& limits) {
  Allowance allowance = limits.Headroom();
  allowance.bytes = Minus(allowance.bytes, ProcessBytes());
  return allowance;
}

Heap::Heap(std::uint64_t max_bytes, const MemoryLimits& limits)
    : ceiling_(SettingAllowance("heap.max", max_bytes)) {
  ceiling_.Narrow(limits.Ceiling());
}

void Heap::SetHeadroom(Allowance headroom) {
  headroom_ = std::move(headroom);
  measured_ = base::Clock::now();
}

const Allowance* Heap::Allocate(std::uint64_t bytes) {
  if (bytes > ceiling_.bytes - used_bytes_) return &ceiling_;
  if (bytes > Minus(headroom_.bytes, ProcessBytes())) return &headroom_;
  used_bytes_ += bytes;
  ProcessBytes() += bytes;
  return nullptr;
}

void Heap::Free(std::uint64_t bytes) {
  used_bytes_ -= bytes;
  ProcessBytes() -= bytes;
}

}  // namespace tensorferry::memory
