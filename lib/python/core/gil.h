#pragma once

#include <optional>
#include <type_traits>

#include "base/interrupt.h"
#include "core/bindings.h"

namespace tensorferry::python {

// Releases the GIL for a scope. While the library waits, Python's signal handlers run at intervals
// on the main thread, and so does `check` on any if it is not None. An exception from either ends
// the wait.
class GilRelease {
 public:
  explicit GilRelease(nb::handle check = Py_None);
  ~GilRelease();
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;

 private:
  bool CheckInterrupt();

  nb::handle check_;
  std::optional<base::Interrupt> interrupt_;
  PyThreadState* state_;
};

// Must be called when the module is imported.
void FindMainThread();

// Runs `work` under a GilRelease. If a signal handler raises meanwhile, this throws that exception,
// and drops the result or the error of `work`.
template <typename Work>
auto WithoutGil(const Work& work, nb::handle check = Py_None) {
  if constexpr (std::is_void_v<decltype(work())>) {
    WithoutGil([&] { return work(), true; }, check);
  } else {
    try {
      auto result = [&] {
        const GilRelease gil_release(check);
        return work();
      }();
      if (PyErr_Occurred() == nullptr) return result;
    } catch (const std::exception&) {
      if (PyErr_Occurred() == nullptr) throw;
    }
    throw nb::python_error();
  }
}

// Takes the exception that a signal handler has raised, and has Python raise it again as soon as
// it next runs bytecode. This is for destructors, which cannot pass an exception on.
void RaiseLater();

// Destroys an object whose destructor may wait. It never throws, so a destructor can call it.
template <typename T>
void ResetWithoutGil(std::optional<T>& slot) {
  std::optional<T> taken = std::exchange(slot, std::nullopt);
  if (!taken) return;
  const nb::error_scope outer_error;
  {
    const GilRelease gil_release;
    taken.reset();
  }
  if (PyErr_Occurred() != nullptr) RaiseLater();
}

}  // namespace tensorferry::python
