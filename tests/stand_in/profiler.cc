// A profiler that only counts NVTX ranges. NVTX_INJECTION64_PATH has it loaded.

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <bit>
#include <memory>

#include "stand_in/driver_state.h"

namespace stand_in {
namespace {

nvtxRangeId_t StartRange(const char* name) {
  return std::bit_cast<nvtxRangeId_t>(new std::string(name));
}

void EndRange(nvtxRangeId_t id) {
  const std::unique_ptr<std::string> name(std::bit_cast<std::string*>(id));
  Driver& driver = TheDriver();
  const base::MutexLock lock(driver.mutex);
  ++driver.state.counts["range " + *name];
}

}  // namespace
}  // namespace stand_in

extern "C" [[gnu::visibility("default")]] int InitializeInjectionNvtx2(
    NvtxGetExportTableFunc_t find) {
  const auto* const callbacks =
      static_cast<const NvtxExportTableCallbacks*>(find(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  if (callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size) == 0) return 0;
  *table[NVTX_CBID_CORE_RangeStartA] = reinterpret_cast<NvtxFunctionPointer>(stand_in::StartRange);
  *table[NVTX_CBID_CORE_RangeEnd] = reinterpret_cast<NvtxFunctionPointer>(stand_in::EndRange);
  return 1;
}
