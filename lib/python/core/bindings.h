#pragma once

#include <nanobind/nanobind.h>

#include "tensorferry/message.h"

// The extension module holds the parts of the package that must be fast or that call the library.
namespace tensorferry::python {

namespace nb = nanobind;

void BindChunks(nb::module_& module);
void BindEndpoint(nb::module_& module);
void BindEventQueue(nb::module_& module);
void BindMemory(nb::module_& module);
void BindMessage(nb::module_& module);
void BindViews(nb::module_& module);
void BindWorker(nb::module_& module);

nb::object Wrap(Message message);
Message Unwrap(nb::handle message);

}  // namespace tensorferry::python
