#pragma once

#include <optional>
#include <type_traits>

#include "base/interrupt.h"
#include "core/bindings.h"

namespace tensorferry::python {

// Lets go of the GIL. While the library waits, signal handlers run now and then, and so does
// `check` if it is not None. An exception from either ends the wait.
class Unlocked {
 public:
  explicit Unlocked(nb::handle check = Py_None);
  ~Unlocked();
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

 private:
  bool Ask();

  nb::handle check_;
  base::Interrupt interrupt_{[this] { return Ask(); }};
  PyThreadState* state_;
};

// Runs `work` so. What a signal handler raised takes the place of its result or its error.
template <typename Work>
auto WithoutGil(const Work& work, nb::handle check = Py_None) {
  if constexpr (std::is_void_v<decltype(work())>) {
    WithoutGil([&] { return work(), true; }, check);
  } else {
    try {
      auto result = [&] {
        const Unlocked unlocked(check);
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
