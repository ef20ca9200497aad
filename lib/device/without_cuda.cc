#include "device/backend.h"

#ifndef TENSORFERRY_WITH_CUDA

namespace tensorferry::device {
namespace {

constexpr const char* kNoCuda = "this build of Tensorferry was made without the CUDA Toolkit";

}  // namespace

std::unique_ptr<memory::Registrar> MakeCudaRegistrar(int) { throw ConfigError(kNoCuda); }

int CountCudaDevices() { throw ConfigError(kNoCuda); }

// NOLINTNEXTLINE(performance-unnecessary-value-param)
std::unique_ptr<Transfer> PlanCudaTransfer(Direction, std::vector<Move>, StreamOrder) {
  throw ConfigError(kNoCuda);
}

}  // namespace tensorferry::device

#endif
