#pragma once

#include <functional>
#include <optional>
#include <utility>

#include "core/bindings.h"
#include "tensorferry/error.h"

// The library's threads never take the GIL. Doing so could deadlock with the library's locks, and
// at exit Python would end the thread. They queue log lines, callbacks and dropped references
// instead, and a thread of tensorferry._events handles them.
namespace tensorferry::python {

// A reference to a Python object that any thread may drop, even without the GIL.
class ObjectRef {
 public:
  explicit ObjectRef(nb::object object) : object_(object.release().ptr()) {}
  ~ObjectRef();
  ObjectRef(const ObjectRef&) = delete;
  ObjectRef& operator=(const ObjectRef&) = delete;

  nb::handle get() const { return object_; }
  // The caller takes over the reference, and must drop it with the GIL or queue it.
  PyObject* Release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_;
};

// Returns a function that queues a call of `callback`, with the failure or None.
std::function<void(const std::optional<Error>&)> QueuedCallback(nb::object callback);

}  // namespace tensorferry::python
