#pragma once

#include <functional>
#include <optional>

#include "core/bindings.h"
#include "tensorferry/error.h"

// The library's threads never take the GIL: that could deadlock with its locks, and would end them
// at exit. They post what they have for Python, and a thread of tensorferry._events collects it.
namespace tensorferry::python {

// A reference that may be dropped on any thread.
class Held {
 public:
  explicit Held(nb::object object) : object_(object.release().ptr()) {}
  ~Held();
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;

  nb::handle get() const { return object_; }
  // Gives the reference up, to a caller that has the GIL or posts it.
  PyObject* Take() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_;
};

// Has `callback` called in Python, with the failure or None.
std::function<void(const std::optional<Error>&)> Posting(nb::object callback);

}  // namespace tensorferry::python
