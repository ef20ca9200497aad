#include <unistd.h>

#include "core/bindings.h"
#include "core/convert.h"
#include "core/gil.h"
#include "core/ndarrays.h"

namespace tensorferry::python {
namespace {

void Translate(const std::exception_ptr& thrown, void*) {
  // At exit, Python unwinds the stack of a daemon thread that asks for the GIL, with no exception.
  // That thread must sleep until the process has gone, as in gil.cc.
  while (!thrown) ::pause();  // NOLINT(bugprone-infinite-loop)
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object exception = ToPython(error);
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
  }
}

}  // namespace
}  // namespace tensorferry::python

NB_MODULE(_core, module) {              // NOLINT: the macro is nanobind's.
  using namespace tensorferry::python;  // NOLINT(google-build-using-namespace)
  // Views may be alive at exit.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(Translate);
  module.attr("__version__") = TENSORFERRY_VERSION;
  FindMainThread();
  ImportErrorClasses();
  ImportNumpy();
  BindEventQueue(module);
  BindMemory(module);
  BindViews(module);
  BindMessage(module);
  BindEndpoint(module);
  BindWorker(module);
  BindChunks(module);
}
