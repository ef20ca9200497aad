#include "device/registration.h"

#include <set>
#include <utility>

#include "base/fork.h"
#include "base/log.h"
#include "base/mutex.h"
#include "device/backend.h"
#include "memory/pinning/pinner.h"
#include "tensorferry/error.h"

namespace tensorferry::device {
namespace {

struct Registration {
  base::Mutex mutex;
  std::string obstacle TF_GUARDED_BY(mutex) =
      "registration with CUDA has not started: it starts with the first tensor on a GPU, or with "
      "cuda.device";
  std::set<int> failed TF_GUARDED_BY(mutex);  // Ordinals.
};

}  // namespace

void StartRegistration(int ordinal) {
  auto& registration = base::PerProcess<Registration>();
  {
    const base::MutexLock lock(registration.mutex);
    // A portable registration serves every device, so the first that works is enough.
    if (registration.obstacle.empty() || registration.failed.contains(ordinal)) return;
  }
  try {
    std::unique_ptr<memory::Registrar> registrar = MakeCudaRegistrar(ordinal);
    {
      const base::MutexLock lock(registration.mutex);
      if (std::exchange(registration.obstacle, {}).empty()) return;
    }
    memory::Pinner::Get().StartRegistering(std::move(registrar));
  } catch (const Error& error) {
    const base::MutexLock lock(registration.mutex);
    if (registration.failed.empty()) {
      base::Log(
          LogLevel::kWarning,
          "memory will not be registered with CUDA device {}: {}. Host tensors are unaffected",
          ordinal, error.what());
    }
    if (!registration.obstacle.empty()) registration.obstacle = error.what();
    registration.failed.insert(ordinal);
  }
}

std::string WhyNotRegistering() {
  auto& registration = base::PerProcess<Registration>();
  const base::MutexLock lock(registration.mutex);
  return registration.obstacle;
}

}  // namespace tensorferry::device
