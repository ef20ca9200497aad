#include "core/gil.h"

#include <unistd.h>

#include <cstdint>
#include <memory>

#include "base/thread.h"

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

std::uint64_t main_thread = 0;

// Python's main thread is the process's first, unless Python is embedded. In a forked child it is
// the first again.
bool MayBeMainThread() {
  return base::IsFirstThread() || PyThread_get_thread_ident() == main_thread;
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

void FindMainThread() {
  main_thread = nb::cast<std::uint64_t>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
}

// A thousand waiting threads that each took the GIL to look for signals would starve the rest.
GilRelease::GilRelease(nb::handle check) : check_(check) {
  if (!check.is_none() || MayBeMainThread())
    interrupt_.emplace([this] { return CheckInterrupt(); });
  state_ = PyEval_SaveThread();
}

GilRelease::~GilRelease() { ReacquireGil(state_); }

bool GilRelease::CheckInterrupt() {
  ReacquireGil(state_);
  if (PyErr_CheckSignals() == 0 && !check_.is_none()) Py_XDECREF(PyObject_CallNoArgs(check_.ptr()));
  const bool raised = PyErr_Occurred() != nullptr;
  state_ = PyEval_SaveThread();
  return raised;
}

}  // namespace tensorferry::python
