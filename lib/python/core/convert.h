#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/bindings.h"
#include "tensorferry/error.h"

namespace tensorferry::python {

// Takes ownership of the result of a call to Python's C API. Throws if the call failed.
nb::object Checked(PyObject* result);

// Names may hold any bytes. Those that are not UTF-8 become lone surrogates, as in os.fsdecode.
std::string Text(nb::handle text, const char* what);
std::optional<std::string> OptionalText(nb::handle text, const char* what);
nb::str Str(std::string_view text);

std::string Bytes(nb::handle buffer, const char* what);
inline nb::bytes ToBytes(std::string_view bytes) { return nb::bytes(bytes.data(), bytes.size()); }

// From a number of seconds, or None.
std::optional<Duration> Seconds(nb::handle seconds, const char* what = "timeout");

// From (code, bits, lanes).
DType ToDType(nb::handle triple);
nb::tuple ToTuple(std::span<const std::int64_t> shape);

// Throws InvalidArgument, naming the tensor.
[[noreturn]] void RefuseTensor(std::string_view name, std::string_view why);

// Must be called once, before ToPython.
void ImportErrorClasses();

// Returns an instance of the matching class in tensorferry.errors. It runs no Python bytecode,
// because a pending signal handler would run there, and raise in the middle of our error.
nb::object ToPython(const Error& error);

// A function of tensorferry._interop.
nb::object Interop(const char* name);

}  // namespace tensorferry::python
