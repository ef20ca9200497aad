#include "core/operands.h"

#include <fmt/core.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "base/text.h"
#include "core/convert.h"
#include "core/dlpack.h"
#include "core/ndarrays.h"

namespace tensorferry::python {
namespace {

// Under the GIL, and never released.
nb::handle torch_tensor;
nb::handle torch_to_dlpack;
nb::handle torch_is_neg;

[[noreturn]] void RefuseTensor(const TensorRef& tensor, std::string_view why) {
  throw InvalidArgument(fmt::format("tensor {}: {}", base::Quote(tensor.name), why));
}

template <typename Managed>
const Managed* Contents(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), Managed::kCapsule) == 0) return nullptr;
  return static_cast<const Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::kCapsule));
}

// A list of its own, since reading one tensor can run code that changes the mapping.
template <typename Out, typename Read>
std::vector<Out> ReadEach(nb::handle tensors, const Read& read) {
  if (PyDict_Check(tensors.ptr()) == 0 && !nb::hasattr(tensors, "items")) {
    throw nb::type_error(fmt::format("tensors must be a mapping from names to tensors, not {}",
                                     Py_TYPE(tensors.ptr())->tp_name)
                             .c_str());
  }
  const nb::object items = Checked(PyMapping_Items(tensors.ptr()));
  std::vector<Out> all;
  all.reserve(nb::len(items));
  for (const nb::handle item : nb::borrow<nb::list>(items)) {
    all.push_back(read(Text(item[0], "a tensor's name"), item[1]));
  }
  return all;
}

}  // namespace

void KnowTorch(nb::handle tensor_type, nb::handle to_dlpack) {
  torch_is_neg = nb::object(tensor_type.attr("is_neg")).release();
  torch_to_dlpack = to_dlpack.inc_ref();
  torch_tensor = tensor_type.inc_ref();
}

// Usually the library has let go by now, and nothing need be posted.
Operands::~Operands() {
  if (owner_.use_count() == 1) Py_DECREF(owner_->Take());
}

std::vector<TensorRef> Operands::Sources(nb::handle tensors) {
  return ReadEach<TensorRef>(tensors, [&](std::string name, nb::handle object) {
    return Source(std::move(name), object);
  });
}

std::vector<TensorOut> Operands::Targets(nb::handle tensors) {
  return ReadEach<TensorOut>(tensors, [&](std::string name, nb::handle object) {
    return Target(std::move(name), object);
  });
}

TensorOut Operands::Target(std::string name, nb::handle object) {
  TensorRef tensor = Read(std::move(name), object, true);
  return {std::move(tensor.name),  const_cast<void*>(tensor.data), tensor.dtype,
          std::move(tensor.shape), std::move(tensor.strides),      std::move(tensor.owner),
          tensor.device,           std::move(tensor.pages)};
}

TensorRef Operands::Read(std::string name, nb::handle object, bool for_writing) {
  TensorRef out{.name = std::move(name)};
  bool writable = true;
  if (!ReadTorch(object, out) && !ReadDirectly(object, out, writable)) {
    const nb::object adapted = Interop("adapt")(Str(out.name), object, stream_, for_writing);
    if (!ReadDirectly(adapted.attr("carrier"), out, writable))
      RefuseTensor(out, "it is not a tensor");
    if (const nb::object dtype = adapted.attr("dtype"); !dtype.is_none())
      out.dtype = ToDType(dtype);
    if (const nb::object pages = adapted.attr("pages"); !pages.is_none()) {
      out.pages = {nb::cast<std::vector<std::int64_t>>(pages), nb::cast<int>(adapted.attr("axis"))};
    }
  }
  if (for_writing && !writable) RefuseTensor(out, "its target is read-only");
  if (out.device) {
    const auto [entry, is_new] = streams_.try_emplace(out.device->ordinal);
    if (is_new) {
      entry->second = std::bit_cast<void*>(
          nb::cast<std::uintptr_t>(Interop("stream_handle")(stream_, entry->first)));
    }
    out.device->stream = entry->second;
  }
  out.owner = owner_;
  return out;
}

bool Operands::ReadDirectly(nb::handle object, TensorRef& out, bool& writable) {
  if (nb::isinstance<Tensor>(object)) {
    const auto& tensor = nb::cast<const Tensor&>(object);
    std::string name = std::move(out.name);
    out = tensor.Ref();
    out.name = std::move(name);
    writable = tensor.writable();
  } else if (nb::isinstance<Buffer>(object)) {
    out = nb::cast<const Buffer&>(object).Ref(out.name);
  } else if (!ReadNdarray(object, out, writable)) {
    return ReadCapsule(object, out, writable);
  }
  kept_.append(object);
  return true;
}

// DLPack knows nothing of torch's lazy conjugation and negation, and would give other values.
bool Operands::ReadTorch(nb::handle object, TensorRef& out) {
  if (!object.type().is(torch_tensor)) return false;
  const nb::object capsule = nb::steal(PyObject_CallOneArg(torch_to_dlpack.ptr(), object.ptr()));
  if (!capsule.is_valid()) {
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
    PyErr_Clear();
    return false;
  }
  const auto* const legacy = Contents<dlpack::Legacy>(capsule);
  bool writable = true;
  if (legacy == nullptr || legacy->tensor.dtype.code == kComplex64.code ||
      !torch_is_neg(object).is(Py_False))
    return false;
  // The capsule holds the tensor, to which `tensor.data = ...` can give other memory.
  if (outlasts_ || legacy->tensor.device_type != dlpack::kCpu)
    kept_.append(object.attr("detach")());
  return ReadCapsule(capsule, out, writable);
}

// The capsule is kept and not consumed, so its producer's destructor runs with the GIL.
bool Operands::ReadCapsule(nb::handle capsule, TensorRef& out, bool& writable) {
  const dlpack::Tensor* tensor = nullptr;
  if (const auto* const legacy = Contents<dlpack::Legacy>(capsule)) {
    tensor = &legacy->tensor;
  } else if (const auto* const versioned = Contents<dlpack::Versioned>(capsule)) {
    if (versioned->major_version != 1) {
      RefuseTensor(out,
                   fmt::format("it is DLPack {}, and only 1 is known", versioned->major_version));
    }
    if ((versioned->flags & dlpack::kSubBytePadded) != 0) {
      RefuseTensor(out, "its elements are padded to a byte each. View it as uint8");
    }
    tensor = &versioned->tensor;
    writable = (versioned->flags & (dlpack::kReadOnly | dlpack::kIsCopy)) == 0;
  } else {
    return false;
  }
  const std::int32_t type = tensor->device_type;
  if (type == dlpack::kCuda || type == dlpack::kCudaManaged) {
    out.device = Device{tensor->device_id};
  } else if (type != dlpack::kCpu && type != dlpack::kCudaHost && type != dlpack::kRocmHost) {
    RefuseTensor(
        out, fmt::format("it is on a device of DLPack type {}, which is neither the host nor CUDA",
                         type));
  }
  out.data = static_cast<const std::byte*>(tensor->data) + tensor->byte_offset;
  out.dtype = tensor->dtype;
  out.shape.assign(tensor->shape, tensor->shape + tensor->rank);
  if (tensor->strides != nullptr)
    out.strides.assign(tensor->strides, tensor->strides + tensor->rank);
  kept_.append(capsule);
  return true;
}

}  // namespace tensorferry::python
