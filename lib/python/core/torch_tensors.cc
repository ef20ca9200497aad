#include "core/torch_tensors.h"

#include <fmt/core.h>

#include <algorithm>
#include <vector>

#include "core/convert.h"

namespace tensorferry::python {
namespace {

struct TorchDType {
  nb::handle torch;
  DType dtype;
};

// Looked up once, because each tensor of each message needs them. They are never released.
struct TorchApi {
  nb::handle tensor_type;
  nb::handle parameter_type;
  nb::handle has_function_mode;
  nb::handle disable_function_modes;
  nb::handle increment_version;
  bool gpus_are_cuda = false;  // A build for ROCm calls its GPUs CUDA too.
  std::vector<TorchDType> dtypes;

  // Methods of a tensor, and then of a storage.
  nb::handle untyped_storage, storage_offset, stride, is_neg, is_conj;
  nb::handle data_ptr, nbytes;
  // The names of a tensor's attributes.
  nb::handle dtype, shape, is_cpu;
};

const TorchApi* torch_api = nullptr;  // Under the GIL.

nb::handle KeepAttribute(nb::handle owner, const char* name) {
  return nb::getattr(owner, name).release();
}

nb::handle KeepName(const char* name) {
  return Checked(PyUnicode_InternFromString(name)).release();
}

nb::object CallMethod(nb::handle method, nb::handle self) {
  return Checked(PyObject_CallOneArg(method.ptr(), self.ptr()));
}

std::int64_t ToInteger(nb::handle number) {
  const std::int64_t value = PyLong_AsLongLong(number.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return value;
}

std::vector<std::int64_t> ToIntegers(nb::handle numbers) {
  const auto tuple = nb::borrow<nb::tuple>(numbers);
  std::vector<std::int64_t> values;
  values.reserve(tuple.size());
  for (const nb::handle number : tuple) values.push_back(ToInteger(number));
  return values;
}

// A mode, such as the one of torch.set_default_device, would run Python code for each attribute.
class WithoutFunctionModes {
 public:
  WithoutFunctionModes() {
    if (torch_api->has_function_mode().is(Py_False)) return;
    guard_ = torch_api->disable_function_modes();
    guard_.attr("__enter__")();
  }
  ~WithoutFunctionModes() {
    if (guard_.is_valid()) Py_XDECREF(PyObject_CallMethod(guard_.ptr(), "__exit__", nullptr));
  }
  WithoutFunctionModes(const WithoutFunctionModes&) = delete;
  WithoutFunctionModes& operator=(const WithoutFunctionModes&) = delete;

 private:
  nb::object guard_;
};

DType ReadTorchDType(nb::handle tensor, std::string_view name) {
  const nb::object dtype = nb::getattr(tensor, torch_api->dtype);
  for (const TorchDType& known : torch_api->dtypes) {
    if (known.torch.is(dtype)) return known.dtype;
  }
  RefuseTensor(name, fmt::format("DLPack has no type for {}", nb::str(dtype).c_str()));
}

std::optional<Device> ReadTorchDevice(nb::handle tensor, std::string_view name) {
  if (nb::getattr(tensor, torch_api->is_cpu).is(Py_True)) return std::nullopt;
  if (torch_api->gpus_are_cuda && nb::getattr(tensor, "is_cuda").is(Py_True)) {
    return Device{nb::cast<int>(tensor.attr("get_device")())};
  }
  RefuseTensor(name, fmt::format("it is on the device '{}', which is neither the host nor CUDA",
                                 nb::str(nb::getattr(tensor, "device")).c_str()));
}

// Whether the elements from `first` on lie within `count`. torch has no negative strides.
bool FitsIn(const TensorRef& tensor, std::int64_t first, std::int64_t count) {
  std::int64_t last = first;
  for (std::size_t i = 0; i < tensor.shape.size(); ++i) {
    std::int64_t reach = 0;
    if (__builtin_mul_overflow(tensor.shape[i] - 1, tensor.strides[i], &reach) || reach < 0 ||
        __builtin_add_overflow(last, reach, &last)) {
      return false;
    }
  }
  return first >= 0 && last < count;
}

TorchMemory ReadTorchMemory(nb::handle tensor, TensorRef& out) {
  const TorchApi& api = *torch_api;
  out.dtype = ReadTorchDType(tensor, out.name);
  out.device = ReadTorchDevice(tensor, out.name);
  TorchMemory memory{CallMethod(api.untyped_storage, tensor)};
  out.shape = ToIntegers(nb::getattr(tensor, api.shape));
  out.strides = ToIntegers(CallMethod(api.stride, tensor));
  if (std::ranges::find(out.shape, 0) != out.shape.end()) return memory;

  const auto* const base = static_cast<const std::byte*>(
      PyLong_AsVoidPtr(CallMethod(api.data_ptr, memory.storage).ptr()));
  const std::int64_t size = base == nullptr ? 0 : ToInteger(CallMethod(api.nbytes, memory.storage));
  const std::int64_t first = ToInteger(CallMethod(api.storage_offset, tensor));
  const std::int64_t element = out.dtype.bits * out.dtype.lanes / 8;
  if (!FitsIn(out, first, size / element)) {
    RefuseTensor(out.name, fmt::format("its storage of {} bytes does not hold all of its elements. "
                                       "It may have been freed, as FSDP does between uses",
                                       size));
  }
  out.data = base + first * element;
  memory.is_lazy =
      CallMethod(api.is_neg, tensor).is(Py_True) ||
      (out.dtype.code == kComplex64.code && CallMethod(api.is_conj, tensor).is(Py_True));
  return memory;
}

}  // namespace

void RegisterTorch(nb::handle torch, const nb::dict& dtypes) {
  const nb::handle tensor = KeepAttribute(torch, "Tensor");
  const nb::object storage = torch.attr("UntypedStorage");
  TorchApi api{
      .tensor_type = tensor,
      .parameter_type = KeepAttribute(torch.attr("nn"), "Parameter"),
      .has_function_mode = KeepAttribute(torch.attr("_C"), "_is_torch_function_mode_enabled"),
      .disable_function_modes = KeepAttribute(torch.attr("_C"), "DisableTorchFunction"),
      .increment_version = KeepAttribute(torch.attr("autograd").attr("graph"), "increment_version"),
      .gpus_are_cuda = nb::getattr(torch.attr("version"), "hip").is_none(),
      .untyped_storage = KeepAttribute(tensor, "untyped_storage"),
      .storage_offset = KeepAttribute(tensor, "storage_offset"),
      .stride = KeepAttribute(tensor, "stride"),
      .is_neg = KeepAttribute(tensor, "is_neg"),
      .is_conj = KeepAttribute(tensor, "is_conj"),
      .data_ptr = KeepAttribute(storage, "data_ptr"),
      .nbytes = KeepAttribute(storage, "nbytes"),
      .dtype = KeepName("dtype"),
      .shape = KeepName("shape"),
      .is_cpu = KeepName("is_cpu")};
  for (const auto [dtype, triple] : dtypes)
    api.dtypes.push_back({dtype.inc_ref(), ToDType(triple)});
  if (torch_api == nullptr) torch_api = new TorchApi(std::move(api));
}

bool IsPlainTorchTensor(nb::handle object) {
  return torch_api != nullptr &&
         (object.type().is(torch_api->tensor_type) || object.type().is(torch_api->parameter_type));
}

TorchMemory ReadTorchTensor(nb::handle tensor, TensorRef& out) {
  const WithoutFunctionModes without_modes;
  try {
    return ReadTorchMemory(tensor, out);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    RefuseTensor(out.name,
                 fmt::format("it is not one strided block of memory. Sparse, nested and zero "
                             "tensors are not, nor are those inside torch.func or a trace ({})",
                             nb::str(error.value()).c_str()));
  }
}

void MarkTorchTensorWritten(nb::handle tensor) { torch_api->increment_version(tensor); }

}  // namespace tensorferry::python
