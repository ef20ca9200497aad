#include "core/gil.h"

#include <unistd.h>

namespace tensorferry::python {
namespace {

// Once the interpreter is shutting down, Python before 3.14 ends a daemon thread that asks for the
// GIL by unwinding its stack, which would abort the process at the first noexcept frame. The thread
// sleeps here instead, until the process has gone.
[[gnu::noinline]] void Relock(PyThreadState* state) {
  struct Trap {
    ~Trap() {
      while (armed) ::pause();  // NOLINT(bugprone-infinite-loop)
    }
    bool armed = true;
  } trap;
  PyEval_RestoreThread(state);
  trap.armed = false;
}

}  // namespace

Unlocked::Unlocked(nb::handle check) : check_(check), state_(PyEval_SaveThread()) {}

Unlocked::~Unlocked() { Relock(state_); }

bool Unlocked::Ask() {
  Relock(state_);
  if (PyErr_CheckSignals() == 0 && !check_.is_none()) Py_XDECREF(PyObject_CallNoArgs(check_.ptr()));
  const bool raised = PyErr_Occurred() != nullptr;
  state_ = PyEval_SaveThread();
  return raised;
}

}  // namespace tensorferry::python
