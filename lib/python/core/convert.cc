#include "core/convert.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"

namespace tensorferry::python {
namespace {

// Longer times are cut to a century, which still fits in a Duration.
constexpr double kLongestSeconds = 100 * 365 * 86400.0;

// The classes of tensorferry.errors, as a tuple indexed by ErrorCode. It is never released.
nb::handle error_classes;

[[noreturn]] void WrongType(nb::handle value, const char* what, const char* wanted) {
  throw nb::type_error(
      fmt::format("{} must be {}, not {}", what, wanted, Py_TYPE(value.ptr())->tp_name).c_str());
}

}  // namespace

nb::object Checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

std::string Text(nb::handle text, const char* what) {
  if (PyUnicode_Check(text.ptr()) == 0) WrongType(text, what, "a str");
  Py_ssize_t size = 0;
  if (const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size)) return {data, data + size};
  PyErr_Clear();
  return Bytes(Checked(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogateescape")), what);
}

std::optional<std::string> OptionalText(nb::handle text, const char* what) {
  if (text.is_none()) return std::nullopt;
  return Text(text, what);
}

nb::str Str(std::string_view text) {
  return nb::borrow<nb::str>(
      Checked(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogateescape")));
}

std::string Bytes(nb::handle buffer, const char* what) {
  if (PyObject_CheckBuffer(buffer.ptr()) == 0) WrongType(buffer, what, "bytes");
  const auto bytes = nb::borrow<nb::bytes>(Checked(PyBytes_FromObject(buffer.ptr())));
  return {bytes.c_str(), bytes.size()};
}

std::optional<Duration> Seconds(nb::handle seconds, const char* what) {
  if (seconds.is_none()) return std::nullopt;
  // Not nb::try_cast, which would swallow a KeyboardInterrupt from inside `__float__`.
  const double value = PyFloat_AsDouble(seconds.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) {
    if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw nb::python_error();
    PyErr_Clear();
    WrongType(seconds, what, "a number of seconds");
  }
  if (!(value >= 0)) {
    throw InvalidArgument(fmt::format("{} must be 0 seconds or more, and this is {}", what, value));
  }
  return std::chrono::ceil<Duration>(
      std::chrono::duration<double>(std::min(value, kLongestSeconds)));
}

DType ToDType(nb::handle triple) {
  return {nb::cast<std::uint8_t>(triple[0]), nb::cast<std::uint8_t>(triple[1]),
          nb::cast<std::uint16_t>(triple[2])};
}

nb::tuple ToTuple(std::span<const std::int64_t> shape) {
  nb::list extents;
  for (const std::int64_t extent : shape) extents.append(extent);
  return nb::tuple(extents);
}

void RefuseTensor(std::string_view name, std::string_view why) {
  throw InvalidArgument(fmt::format("tensor {}: {}", base::Quote(name), why));
}

void ImportErrorClasses() {
  error_classes = nb::getattr(nb::module_::import_("tensorferry.errors"), "_BY_CODE").release();
}

nb::object ToPython(const Error& error) {
  return error_classes[static_cast<int>(error.code())](Str(error.what()));
}

nb::object Interop(const char* name) {
  // The import is not the static's initializer, because an import can release the GIL. Another
  // thread could then wait for the initializer while it holds the GIL, which is a deadlock.
  static nb::handle module;
  if (!module.is_valid()) module = nb::module_::import_("tensorferry._interop").release();
  return module.attr(name);
}

}  // namespace tensorferry::python
