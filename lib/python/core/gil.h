#pragma once

#include <optional>
#include <type_traits>

#include "base/interrupt.h"
#include "core/bindings.h"

namespace tensorferry::python {

// Lets go of the GIL. While the library waits, signal handlers run now and then. An exception from
// one ends the wait.
class Unlocked {
 public:
  Unlocked();
  ~Unlocked();
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

 private:
  bool Ask();

  base::Interrupt interrupt_{[this] { return Ask(); }};
  PyThreadState* state_;
};

// Runs `work` so. What a signal handler raised takes the place of its result or its error.
template <typename Work>
auto WithoutGil(const Work& work) {
  if constexpr (std::is_void_v<decltype(work())>) {
    WithoutGil([&] { return work(), true; });
  } else {
    try {
      auto result = [&] {
        const Unlocked unlocked;
        return work();
      }();
      if (PyErr_Occurred() == nullptr) return result;
    } catch (const std::exception&) {
      if (PyErr_Occurred() == nullptr) throw;
    }
    throw nb::python_error();
  }
}

// Destroys what may wait, from a destructor.
template <typename T>
void ResetWithoutGil(std::optional<T>& slot) {
  std::optional<T> doomed = std::exchange(slot, std::nullopt);
  if (!doomed) return;
  const nb::error_scope outer_error;
  {
    const Unlocked unlocked;
    doomed.reset();
  }
  if (PyErr_Occurred() != nullptr) PyErr_WriteUnraisable(nullptr);
}

}  // namespace tensorferry::python
