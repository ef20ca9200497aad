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

Room HeadroomBesideHeap(const MemoryLimits& limits) {
  Room room = limits.Headroom();
  room.bytes = Minus(room.bytes, ProcessBytes());
  return room;
}

Heap::Heap(std::uint64_t max_bytes, const MemoryLimits& limits)
    : ceiling_(SettingRoom("heap.max", max_bytes)) {
  ceiling_.Narrow(limits.Ceiling());
}

void Heap::SetHeadroom(Room headroom) {
  headroom_ = std::move(headroom);
  measured_ = base::Clock::now();
}

const Room* Heap::Take(std::uint64_t bytes) {
  if (bytes > ceiling_.bytes - used_bytes_) return &ceiling_;
  if (bytes > Minus(headroom_.bytes, ProcessBytes())) return &headroom_;
  used_bytes_ += bytes;
  ProcessBytes() += bytes;
  return nullptr;
}

void Heap::Give(std::uint64_t bytes) {
  used_bytes_ -= bytes;
  ProcessBytes() -= bytes;
}

}  // namespace tensorferry::memory
