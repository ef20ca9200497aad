#include "base/log.h"
#include "base/text.h"
#include "device/backend.h"
#include "device/cuda/context.h"
#include "device/nvtx_range.h"

namespace tensorferry::device {
namespace {

class CudaRegistrar final : public memory::Registrar {
 public:
  explicit CudaRegistrar(int ordinal) : context_(Context::Of(ordinal)) {}

  std::optional<std::string> Register(std::span<std::byte> bytes, bool read_only) override {
    const NvtxRange shown("tensorferry: register");
    const unsigned flags =
        CU_MEMHOSTREGISTER_PORTABLE | (read_only ? CU_MEMHOSTREGISTER_READ_ONLY : 0);
    const Context::Scope scope(context_);
    const CUresult result =
        context_.driver().call_cuMemHostRegister(bytes.data(), bytes.size(), flags);
    if (result == CUDA_SUCCESS) return std::nullopt;
    return context_.driver().Describe(result);
  }

  void Unregister(std::span<std::byte> bytes) override {
    const Context::Scope scope(context_);
    const CUresult result = context_.driver().call_cuMemHostUnregister(bytes.data());
    // At exit the driver may have shut down first, which unregisters everything.
    if (result == CUDA_SUCCESS || result == CUDA_ERROR_DEINITIALIZED || !warnings_.Allow()) return;
    base::Log(LogLevel::kWarning, "unregistering {} from CUDA failed with {}",
              base::FormatBytes(bytes.size()), context_.driver().Describe(result));
  }

 private:
  const Context& context_;
  base::RateLimit warnings_{std::chrono::minutes(1)};
};

}  // namespace

std::unique_ptr<memory::Registrar> MakeCudaRegistrar(int ordinal) {
  return std::make_unique<CudaRegistrar>(ordinal);
}

}  // namespace tensorferry::device
