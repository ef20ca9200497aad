#include "device/cuda/tensor_copier.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>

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
std::uint64_t UnitOf(const Move& move) {
  auto bits = kWidestUnit | reinterpret_cast<std::uintptr_t>(move.data) | move.geometry.run();
  for (const Geometry::Axis& axis : move.geometry.axes()) {
    bits |= static_cast<std::uint64_t>(axis.step);
  }
  return std::uint64_t{1} << std::countr_zero(bits);
}

std::vector<std::int64_t> PlanOf(const Geometry& geometry, std::uint64_t unit) {
  const auto pages_offset =
      static_cast<std::int64_t>((3 * (geometry.axes().size() + 1) + 1) * sizeof(std::int64_t));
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

void TensorCopier::Queue(Direction direction, const Move& move, std::byte* block) {
  std::byte* host = block + move.offset;
  const std::uint64_t runs = move.geometry.CountRuns();
  const bool many_short = runs > kFewRuns && move.geometry.nbytes() / runs < kLongRun;
  if (many_short && QueueByKernel(direction, move, host)) return;
  move.geometry.ForEachRun([&](std::int64_t offset, std::uint64_t size) {
    copier_.Queue(direction, host, reinterpret_cast<CUdeviceptr>(move.data) + offset, size);
    host += size;
  });
}

bool TensorCopier::QueueByKernel(Direction direction, const Move& move, std::byte* host) {
  SideStream& side = copier_.side();
  CUfunction kernel = GatherKernel(side.context());
  if (kernel == nullptr) return false;
  std::uint64_t unit = UnitOf(move);
  std::vector<std::int64_t> words = PlanOf(move.geometry, unit);
  const std::uint64_t plan_bytes = words.size() * sizeof(std::int64_t);
  CUdeviceptr scratch = side.Scratch();
  CUdeviceptr plan = scratch != 0 ? side.PlanMemory(plan_bytes) : 0;
  if (plan == 0) {
    WarnOfRunByRun(side.context().Explain(CUDA_ERROR_OUT_OF_MEMORY, "cuMemAlloc").what());
    return false;
  }
  if (words != uploaded_plan_) {
    copier_.Upload(words.data(), plan, plan_bytes);
    uploaded_plan_ = std::move(words);
  }

  auto tensor = reinterpret_cast<CUdeviceptr>(move.data);
  std::uint64_t gather = direction == Direction::kToHost ? 1 : 0;
  const std::uint64_t nbytes = move.geometry.nbytes();
  for (std::uint64_t done = 0; done < nbytes; done += SideStream::kScratchBytes) {
    const std::uint64_t size = std::min(SideStream::kScratchBytes, nbytes - done);
    std::uint64_t first = done / unit;
    std::uint64_t count = size / unit;
    std::array<void*, 7> arguments = {&tensor, &scratch, &plan, &first, &count, &unit, &gather};
    const auto blocks = static_cast<unsigned>((count + kThreadsPerBlock - 1) / kThreadsPerBlock);
    if (gather == 0) copier_.Queue(direction, host + done, scratch, size);
    TF_CUDA_CHECK(side.context(), cuLaunchKernel, kernel, blocks, 1, 1, kThreadsPerBlock, 1, 1, 0,
                  side.stream(), arguments.data(), nullptr);
    if (gather == 1) copier_.Queue(direction, host + done, scratch, size);
  }
  return true;
}

}  // namespace tensorferry::device
