#include <unistd.h>

#include "core/bindings.h"
#include "core/convert.h"
#include "core/ndarrays.h"

namespace tensorferry::python {
namespace {

void Translate(const std::exception_ptr& thrown, void*) {
  // What unwinds without an exception is a daemon thread that asked for the GIL at exit. See
  // gil.cc.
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
  ImportNumpy();
  BindMailbox(module);
  BindMemory(module);
  BindViews(module);
  BindMessage(module);
  BindEndpoint(module);
  BindWorker(module);
  BindChunks(module);
}
