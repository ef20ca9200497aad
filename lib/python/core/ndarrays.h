#pragma once

#include <cstdint>
#include <span>

#include "core/bindings.h"

// Every use of NumPy's C API is here. That API is several times faster than NumPy's Python one.
namespace tensorferry::python {

void ImportNumpy();

// Fills in `out` if `object` is a plain ndarray of a built-in number type, in this machine's byte
// order and with strides of whole elements.
bool ReadNdarray(nb::handle object, TensorRef& out, bool& writable);

// A dense array over `data`, which holds `owner`.
nb::object MakeNdarray(const void* data, DType dtype, std::span<const std::int64_t> shape,
                       bool writable, nb::handle owner);

// An array over a host tensor that has no pages, which holds `owner`. Its dtype is not the
// tensor's, but one that NumPy has and that is as wide. Only for reading, whatever its flags say.
nb::object MakeOpaqueNdarray(const TensorRef& tensor, nb::handle owner);

}  // namespace tensorferry::python
