#include "core/gil.h"

#include <unistd.h>

#include <memory>

namespace tensorferry::python {
namespace {

// Once the interpreter is shutting down, Python before 3.14 ends a daemon thread that asks for the
// GIL by unwinding its stack, which would abort the process at the first noexcept frame. The thread
// sleeps here instead, until the process has gone.
[[gnu::noinline]] void ReacquireGil(PyThreadState* state) {
  struct SleepIfUnwound {
    ~SleepIfUnwound() {
      while (armed) ::pause();  // NOLINT(bugprone-infinite-loop)
    }
    bool armed = true;
  } guard;
  PyEval_RestoreThread(state);
  guard.armed = false;
}

int RaisePending(void* pending) {
  const std::unique_ptr<nb::python_error> error(static_cast<nb::python_error*>(pending));
  error->restore();
  return -1;
}

}  // namespace

void RaiseLater() {
  auto* const error = new nb::python_error();
  if (Py_AddPendingCall(RaisePending, error) == 0) return;
  RaisePending(error);  // Python's queue of pending calls is full.
  PyErr_WriteUnraisable(nullptr);
}

GilRelease::GilRelease(nb::handle check) : check_(check), state_(PyEval_SaveThread()) {}

GilRelease::~GilRelease() { ReacquireGil(state_); }

bool GilRelease::CheckInterrupt() {
  ReacquireGil(state_);
  if (PyErr_CheckSignals() == 0 && !check_.is_none()) Py_XDECREF(PyObject_CallNoArgs(check_.ptr()));
  const bool raised = PyErr_Occurred() != nullptr;
  state_ = PyEval_SaveThread();
  return raised;
}

}  // namespace tensorferry::python
