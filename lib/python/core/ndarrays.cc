#include "core/ndarrays.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/arrayobject.h>

#include <algorithm>
#include <array>

#include "core/convert.h"

namespace tensorferry::python {
namespace {

struct NumpyType {
  int number;
  DType dtype;
};

static_assert(sizeof(npy_intp) == sizeof(std::int64_t));
constexpr std::array<NumpyType, 16> kNumpyTypes = {{{NPY_FLOAT32, kFloat32},
                                                    {NPY_FLOAT16, kFloat16},
                                                    {NPY_FLOAT64, kFloat64},
                                                    {NPY_UINT8, kUInt8},
                                                    {NPY_INT64, kInt64},
                                                    {NPY_INT32, kInt32},
                                                    {NPY_INT16, kInt16},
                                                    {NPY_INT8, kInt8},
                                                    {NPY_UINT16, kUInt16},
                                                    {NPY_UINT32, kUInt32},
                                                    {NPY_UINT64, kUInt64},
                                                    {NPY_BOOL, kBool},
                                                    {NPY_COMPLEX64, kComplex64},
                                                    {NPY_COMPLEX128, kComplex128},
                                                    {NPY_LONGLONG, kInt64},
                                                    {NPY_ULONGLONG, kUInt64}}};

// A new reference.
PyArray_Descr* DescriptorOf(DType dtype) {
  const auto* const known = std::ranges::find(kNumpyTypes, dtype, &NumpyType::dtype);
  if (known != kNumpyTypes.end()) return PyArray_DescrFromType(known->number);
  return reinterpret_cast<PyArray_Descr*>(
      Interop("numpy_dtype")(Str(ToString(dtype))).release().ptr());
}

nb::object NewNdarray(const void* data, DType dtype, std::span<const std::int64_t> shape,
                      const std::int64_t* byte_strides, bool writable, nb::handle owner) {
  nb::object array = Checked(
      PyArray_NewFromDescr(&PyArray_Type, DescriptorOf(dtype), static_cast<int>(shape.size()),
                           shape.data(), byte_strides, const_cast<void*>(data),
                           writable && data != nullptr ? NPY_ARRAY_WRITEABLE : 0, nullptr));
  if (data != nullptr && PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()),
                                               owner.inc_ref().ptr()) < 0) {
    throw nb::python_error();
  }
  return array;
}

}  // namespace

void ImportNumpy() {
  if (_import_array() < 0) throw nb::python_error();
}

bool ReadNdarray(nb::handle object, TensorRef& out, bool& writable) {
  if (PyArray_CheckExact(object.ptr()) == 0) return false;
  auto* const array = reinterpret_cast<PyArrayObject*>(object.ptr());
  const auto* const known = std::ranges::find(kNumpyTypes, PyArray_TYPE(array), &NumpyType::number);
  if (known == kNumpyTypes.end() || !PyArray_ISNOTSWAPPED(array)) return false;
  const int rank = PyArray_NDIM(array);
  if (!PyArray_IS_C_CONTIGUOUS(array)) {
    const std::int64_t element = known->dtype.bits / 8;
    std::vector<std::int64_t> strides(PyArray_STRIDES(array), PyArray_STRIDES(array) + rank);
    for (std::int64_t& stride : strides) {
      if (stride % element != 0) return false;
      stride /= element;
    }
    out.strides = std::move(strides);
  }
  out.data = PyArray_DATA(array);
  out.dtype = known->dtype;
  out.shape.assign(PyArray_DIMS(array), PyArray_DIMS(array) + rank);
  writable = PyArray_ISWRITEABLE(array);
  return true;
}

nb::object MakeNdarray(const void* data, DType dtype, std::span<const std::int64_t> shape,
                       bool writable, nb::handle owner) {
  return NewNdarray(data, dtype, shape, nullptr, writable, owner);
}

nb::object MakeOpaqueNdarray(const TensorRef& tensor, nb::handle owner) {
  const int bits = tensor.dtype.bits * tensor.dtype.lanes;
  const DType dtype = bits == 128 ? kComplex128 : DType{.bits = static_cast<std::uint8_t>(bits)};
  std::vector<std::int64_t> strides = tensor.strides;
  for (std::int64_t& stride : strides) stride *= bits / 8;
  return NewNdarray(tensor.data, dtype, tensor.shape, strides.empty() ? nullptr : strides.data(),
                    true, owner);
}

}  // namespace tensorferry::python
