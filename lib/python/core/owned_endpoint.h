#pragma once

#include <optional>

#include "core/bindings.h"
#include "tensorferry/endpoint.h"

namespace tensorferry::python {

// The Endpoint behind a Python object. Destroying it flushes it, which other Python threads must
// not have to wait for. One that is never destroyed is closed after the interpreter has ended, so
// that its peers hear a goodbye.
class OwnedEndpoint {
 public:
  OwnedEndpoint(nb::handle name, nb::handle file, const nb::dict& settings);
  ~OwnedEndpoint();
  OwnedEndpoint(const OwnedEndpoint&) = delete;
  OwnedEndpoint& operator=(const OwnedEndpoint&) = delete;

  Endpoint& operator*() { return *endpoint_; }
  Endpoint* operator->() { return &*endpoint_; }

  static void CloseAll();

 private:
  std::optional<Endpoint> endpoint_;
};

Target ToTarget(nb::handle to, const char* what);

// The calls that wait for a message.
void BindReceiving(nb::module_& module, nb::class_<OwnedEndpoint>& endpoint);

// The environment, then the file if it is not None, then the settings.
Config ToConfig(nb::handle file, const nb::dict& settings);

}  // namespace tensorferry::python
