#include "device/registration.h"

#include <mutex>
#include <set>

#include "base/fork.h"
#include "base/log.h"
#include "device/cuda/registrar.h"
#include "memory/pinner.h"
#include "tensorferry/error.h"

namespace tensorferry::device {
namespace {

struct Registration {
  std::mutex mutex;
  bool started = false;
  std::set<int> failed;  // Ordinals.
};

std::unique_ptr<memory::Registrar> MakeRegistrar([[maybe_unused]] int ordinal) {
#ifdef TENSORFERRY_WITH_CUDA
  return MakeCudaRegistrar(ordinal);
#else
  throw ConfigError("this build of Tensorferry was made without the CUDA Toolkit");
#endif
}

}  // namespace

void StartRegistration(int ordinal) {
  auto& registration = base::PerProcess<Registration>();
  const std::lock_guard lock(registration.mutex);
  // A portable registration serves every device, so the first that works is enough.
  if (registration.started || registration.failed.contains(ordinal)) return;
  try {
    memory::Pinner::Get().StartRegistering(MakeRegistrar(ordinal));
    registration.started = true;
  } catch (const ConfigError& error) {
    if (registration.failed.empty()) {
      base::Log(
          LogLevel::kWarning,
          "memory will not be registered with CUDA device {}: {}. Host tensors are unaffected",
          ordinal, error.what());
    }
    registration.failed.insert(ordinal);
  }
}

}  // namespace tensorferry::device
