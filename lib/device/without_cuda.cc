#include "device/backend.h"
#include "device/device_segment.h"
#include "device/nvtx_range.h"

#ifndef TENSORFERRY_WITH_CUDA

namespace tensorferry::device {
namespace {

constexpr const char* kNoCuda = "this build of Tensorferry was made without the CUDA Toolkit";

}  // namespace

std::unique_ptr<memory::Registrar> MakeCudaRegistrar(int) { throw ConfigError(kNoCuda); }

std::vector<Gpu> ListGpus() { throw ConfigError(kNoCuda); }

Device IdleStream(int) { throw ConfigError(kNoCuda); }

std::shared_ptr<DeviceSegment> DeviceSegment::Create(int, std::uint64_t) {
  throw ConfigError(kNoCuda);
}

// NOLINTNEXTLINE(performance-unnecessary-value-param)
std::shared_ptr<DeviceSegment> DeviceSegment::Import(const io::Fd&, Description,
                                                     std::optional<int>) {
  throw ConfigError(kNoCuda);
}

// NOLINTNEXTLINE(performance-unnecessary-value-param)
std::unique_ptr<Transfer> PlanCudaTransfer(Direction, std::vector<Move>, StreamOrder) {
  throw ConfigError(kNoCuda);
}

std::shared_ptr<void> MarkCudaStream(const Device&) { throw ConfigError(kNoCuda); }

int DeviceForManaged(const void*, void*) { throw ConfigError(kNoCuda); }

void AwaitMark(const Device&, const WaitLimit&) { throw ConfigError(kNoCuda); }

NvtxRange::NvtxRange(const char*) {}

NvtxRange::~NvtxRange() = default;

}  // namespace tensorferry::device

#endif
