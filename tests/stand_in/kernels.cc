// Modules and launches.

#include <cudaTypedefs.h>

#include "stand_in/driver_state.h"
#include "stand_in/ptx.h"

// NOLINTNEXTLINE(readability-identifier-naming): cuda.h declares it.
struct CUmod_st {
  CUcontext context = nullptr;
  stand_in::Kernel kernel;
};

namespace stand_in {
namespace {

void LoadModule(CUmodule* module, const void* image) {
  static auto* const modules = new std::list<CUmod_st>;
  Call call("cuModuleLoadData");
  call.Unsafe();
  *module =
      &modules->emplace_back(CUmod_st{Call::Context(), Parse(static_cast<const char*>(image))});
}

void FindFunction(CUfunction* function, CUmodule module, const char* name) {
  const Call call("cuModuleGetFunction");
  Require(module->kernel.name == name, CUDA_ERROR_NOT_FOUND);
  *function = reinterpret_cast<CUfunction>(module);
}

void Launch(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned width,
            unsigned block_y, unsigned block_z, unsigned shared, CUstream handle, void** values,
            void** extra) {
  Call call("cuLaunchKernel");
  const CUmod_st& module = *reinterpret_cast<CUmodule>(function);
  CUstream stream = call.Stream(handle);
  Require(module.context == stream->context, CUDA_ERROR_INVALID_HANDLE);
  Require(blocks > 0 && width > 0 && width <= 1024);
  Require(grid_y * grid_z * block_y * block_z == 1 && shared == 0 && extra == nullptr,
          CUDA_ERROR_NOT_SUPPORTED);
  std::vector<std::uint64_t> arguments(module.kernel.parameters.size());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    arguments[i] = *static_cast<const std::uint64_t*>(values[i]);
  }
  auto memory = call.state.allocations;
  std::erase_if(memory,
                [&](const auto& one) { return one.second.ordinal != module.context->ordinal; });
  call.Queue(stream,
             {.run = [&module, arguments, blocks, width,
                      memory] { return Run(module.kernel, arguments, blocks, width, memory); },
              .is_kernel = true});
}

STAND_IN_ENTRY(cuModuleLoadData, 2000, LoadModule);
STAND_IN_ENTRY(cuModuleGetFunction, 2000, FindFunction);
STAND_IN_ENTRY(cuLaunchKernel, 4000, Launch);

}  // namespace
}  // namespace stand_in
