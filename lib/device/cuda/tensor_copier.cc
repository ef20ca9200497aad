#include "device/cuda/tensor_copier.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <utility>

#include "base/log.h"
#include "base/mutex.h"
#include "device/cuda/gather_kernel.h"

namespace tensorferry::device {
namespace {

// A driver call costs about as much as copying a few hundred KiB.
constexpr std::uint64_t kLongRun = kMiB;
constexpr std::uint64_t kFewRuns = 4;
constexpr unsigned kThreadsPerBlock = 256;
constexpr std::uint64_t kWidestUnit = 16;

void WarnOfRunByRun(std::string_view why) {
  static base::RateLimit limit(std::chrono::minutes(10));
  if (!limit.Allow()) return;
  base::Log(LogLevel::kWarning,
            "{}, so strided and paged tensors are copied a run at a time, which is slow", why);
}

struct Kernels {
  base::Mutex mutex;
  // Null where the driver cannot compile it.
  std::map<int, CUfunction> by_ordinal TF_GUARDED_BY(mutex);
};

CUfunction GatherKernel(const Context& context) {
  auto& kernels = base::PerProcess<Kernels>();
  const base::MutexLock lock(kernels.mutex);
  const auto [entry, is_new] = kernels.by_ordinal.try_emplace(context.ordinal());
  if (!is_new) return entry->second;
  CUmodule module = nullptr;
  CUresult result = context.driver().call_cuModuleLoadData(&module, kGatherPtx);
  if (result == CUDA_SUCCESS) {
    result = context.driver().call_cuModuleGetFunction(&entry->second, module, kGatherName);
  }
  if (result == CUDA_SUCCESS) return entry->second;
  WarnOfRunByRun(context.Explain(result, "loading the gather kernel").what());
  entry->second = nullptr;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) kernels.by_ordinal.erase(entry);  // That may pass.
  return nullptr;
}

// The widest access that is aligned everywhere.
std::uint64_t UnitOf(const Move& move, PackedRange range, CUdeviceptr packed) {
  auto bits = kWidestUnit | reinterpret_cast<std::uintptr_t>(move.data) | move.geometry.run() |
              range.begin | range.end | packed;
  for (const Geometry::Axis& axis : move.geometry.axes()) {
    bits |= static_cast<std::uint64_t>(axis.step);
  }
  return std::uint64_t{1} << std::countr_zero(bits);
}

std::uint64_t PlanBytes(const Geometry& geometry) {
  return (3 * (geometry.axes().size() + 1) + 1 + geometry.pages().size()) * sizeof(std::int64_t);
}

std::vector<std::int64_t> PlanOf(const Geometry& geometry, std::uint64_t unit) {
  const auto pages_offset =
      static_cast<std::int64_t>(PlanBytes(geometry) - std::span(geometry.pages()).size_bytes());
  std::vector<std::int64_t> plan = {static_cast<std::int64_t>(geometry.run() / unit),
                                    static_cast<std::int64_t>(unit), 0};
  for (const Geometry::Axis& axis : geometry.axes()) {
    plan.insert(plan.end(), {axis.count, axis.step, axis.paged ? pages_offset : 0});
  }
  plan.push_back(0);
  plan.insert(plan.end(), geometry.pages().begin(), geometry.pages().end());
  return plan;
}

}  // namespace

void TensorCopier::Queue(std::span<const Move> moves, std::byte* block) {
  for (const Move& move : moves) {
    const std::uint64_t runs = move.geometry.CountRuns();
    const bool many_short = runs > kFewRuns && move.geometry.nbytes() / runs < kLongRun;
    if (many_short && PrepareKernel(move)) {
      AddToBatch(move, block + move.offset);
      continue;
    }
    QueueBatch();
    std::byte* host = block + move.offset + move.range.begin;
    move.geometry.ForEachRun(move.range, [&](std::int64_t offset, std::uint64_t size) {
      copier_.Queue(host, reinterpret_cast<CUdeviceptr>(move.data) + offset, size);
      host += size;
    });
  }
  QueueBatch();
}

bool TensorCopier::PrepareKernel(const Move& move) {
  SideStream& side = copier_.side();
  if (kernel_ == nullptr) kernel_ = GatherKernel(side.context());
  if (kernel_ == nullptr) return false;
  const CUdeviceptr plan = side.Scratch() != 0 ? side.PlanMemory(PlanBytes(move.geometry)) : 0;
  if (plan == 0) {
    WarnOfRunByRun(side.context().Explain(CUDA_ERROR_OUT_OF_MEMORY, "cuMemAlloc").what());
    return false;
  }
  if (std::exchange(plan_, plan) != plan) uploaded_plan_.clear();
  return true;
}

void TensorCopier::AddToBatch(const Move& move, std::byte* packed) {
  for (std::uint64_t at = move.range.begin; at < move.range.end;) {
    const std::uint64_t size = std::min(SideStream::kScratchBytes, move.range.end - at);
    if (batch_bytes_.data() + batch_bytes_.size() != packed + at ||
        batch_bytes_.size() + size > SideStream::kScratchBytes) {
      QueueBatch();
      batch_bytes_ = {packed + at, 0};
    }
    batch_.push_back({&move, {at, at + size}});
    batch_bytes_ = {batch_bytes_.data(), batch_bytes_.size() + size};
    at += size;
  }
}

void TensorCopier::QueueBatch() {
  if (batch_.empty()) return;
  const CUdeviceptr scratch = copier_.side().Scratch();
  const std::span<std::byte> host = std::exchange(batch_bytes_, {});
  const bool gathers = copier_.direction() == Direction::kToHost;
  if (!gathers) copier_.Queue(host.data(), scratch, host.size());
  CUdeviceptr packed = scratch;
  for (const Launch& launch : std::exchange(batch_, {})) {
    QueueKernel(launch, packed);
    packed += launch.range.size();
  }
  if (gathers) copier_.Queue(host.data(), scratch, host.size());
}

void TensorCopier::QueueKernel(const Launch& launch, CUdeviceptr packed) {
  const Move& move = *launch.move;
  std::uint64_t unit = UnitOf(move, launch.range, packed);
  if (std::vector<std::int64_t> words = PlanOf(move.geometry, unit); words != uploaded_plan_) {
    copier_.Upload(words.data(), plan_, PlanBytes(move.geometry));
    uploaded_plan_ = std::move(words);
  }
  auto tensor = reinterpret_cast<CUdeviceptr>(move.data);
  std::uint64_t gather = copier_.direction() == Direction::kToHost ? 1 : 0;
  std::uint64_t first = launch.range.begin / unit;
  std::uint64_t count = launch.range.size() / unit;
  std::array<void*, 7> arguments = {&tensor, &packed, &plan_, &first, &count, &unit, &gather};
  const auto blocks = static_cast<unsigned>((count + kThreadsPerBlock - 1) / kThreadsPerBlock);
  const SideStream& side = copier_.side();
  TF_CUDA_CHECK(side.context(), cuLaunchKernel, kernel_, blocks, 1, 1, kThreadsPerBlock, 1, 1, 0,
                side.stream(), arguments.data(), nullptr);
}

}  // namespace tensorferry::device
