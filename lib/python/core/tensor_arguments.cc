#include "core/tensor_arguments.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "core/convert.h"
#include "core/dlpack.h"
#include "core/ndarrays.h"
#include "device/backend.h"
#include "endpoint/tensors/views.h"
#include "tensorferry/strings.h"

namespace tensorferry::python {
namespace {

// DLPack gives managed memory the id 0, whatever GPU uses it.
constexpr int kManaged = std::numeric_limits<int>::min();

template <typename Managed>
const Managed* CapsulePointer(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), Managed::kCapsule) == 0) return nullptr;
  return static_cast<const Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::kCapsule));
}

// The capsule is kept and not consumed, so its producer's destructor runs with the GIL.
bool ReadCapsule(nb::handle capsule, TensorRef& out, bool& writable) {
  const dlpack::Tensor* tensor = nullptr;
  if (const auto* const legacy = CapsulePointer<dlpack::Legacy>(capsule)) {
    tensor = &legacy->tensor;
  } else if (const auto* const versioned = CapsulePointer<dlpack::Versioned>(capsule)) {
    if (versioned->major_version != 1) {
      RefuseTensor(out.name,
                   fmt::format("it is DLPack {}, and only 1 is known", versioned->major_version));
    }
    if ((versioned->flags & dlpack::kSubBytePadded) != 0) {
      RefuseTensor(out.name, "its elements are padded to a byte each. View it as uint8");
    }
    tensor = &versioned->tensor;
    writable = (versioned->flags & (dlpack::kReadOnly | dlpack::kIsCopy)) == 0;
  } else {
    return false;
  }
  const std::int32_t type = tensor->device_type;
  if (type == dlpack::kCuda || type == dlpack::kCudaManaged) {
    out.device = Device{type == dlpack::kCuda ? tensor->device_id : kManaged};
  } else if (type != dlpack::kCpu && type != dlpack::kCudaHost && type != dlpack::kRocmHost) {
    RefuseTensor(
        out.name,
        fmt::format("it is on a device of DLPack type {}, which is neither the host nor CUDA",
                    type));
  }
  out.data = static_cast<const std::byte*>(tensor->data) + tensor->byte_offset;
  out.dtype = tensor->dtype;
  out.shape.assign(tensor->shape, tensor->shape + tensor->rank);
  if (tensor->strides != nullptr)
    out.strides.assign(tensor->strides, tensor->strides + tensor->rank);
  return true;
}

// Not nb::hasattr, which would swallow a KeyboardInterrupt from inside `__getattr__`.
bool HasItems(nb::handle object) {
  if (nb::steal(PyObject_GetAttrString(object.ptr(), "items")).is_valid()) return true;
  if (PyErr_ExceptionMatches(PyExc_AttributeError) == 0) throw nb::python_error();
  PyErr_Clear();
  return false;
}

// Copies the items to a list first, since reading one tensor can run code that changes the mapping.
template <typename Out, typename Read>
std::vector<Out> ReadEach(nb::handle tensors, const Read& read) {
  if (PyDict_Check(tensors.ptr()) == 0 && !HasItems(tensors)) {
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

// Usually the library has dropped its references by now. Then ours is dropped here, with the GIL,
// instead of through the event queue.
TensorArguments::~TensorArguments() {
  if (owner_.use_count() == 1) Py_DECREF(owner_->Release());
}

std::vector<TensorRef> TensorArguments::Sources(nb::handle tensors) {
  return ReadEach<TensorRef>(tensors, [&](std::string name, nb::handle object) {
    return Source(std::move(name), object);
  });
}

std::vector<TensorOut> TensorArguments::Targets(nb::handle tensors) {
  return ReadEach<TensorOut>(tensors, [&](std::string name, nb::handle object) {
    return Target(std::move(name), object);
  });
}

TensorOut TensorArguments::Target(std::string name, nb::handle object) {
  TensorRef tensor = Read(std::move(name), object, true);
  return {std::move(tensor.name),  const_cast<void*>(tensor.data), tensor.dtype,
          std::move(tensor.shape), std::move(tensor.strides),      std::move(tensor.owner),
          tensor.device,           std::move(tensor.pages)};
}

TensorRef TensorArguments::Read(std::string name, nb::handle object, bool for_writing) {
  TensorRef out{.name = std::move(name)};
  if (!ReadDirectly(object, out, for_writing)) {
    const nb::object adapted = Interop("adapt")(Str(out.name), object, stream_, for_writing);
    if (!ReadDirectly(adapted.attr("carrier"), out, for_writing))
      RefuseTensor(out.name, "it is not a tensor");
    if (const nb::object dtype = adapted.attr("dtype"); !dtype.is_none())
      out.dtype = ToDType(dtype);
    if (const nb::object pages = adapted.attr("pages"); !pages.is_none()) {
      const auto indices = nb::cast<nb::bytes>(pages);
      out.pages = {std::vector<std::int64_t>(indices.size() / sizeof(std::int64_t)),
                   nb::cast<int>(adapted.attr("axis"))};
      std::copy_n(indices.c_str(), indices.size(),
                  reinterpret_cast<char*>(out.pages->indices.data()));
    }
  }
  if (out.pages && out.dtype == kStrings) RefuseTensor(out.name, "strings have no pages");
  if (out.device) {
    const int ordinal = out.device->ordinal;
    out.device = ordinal == kManaged ? StreamForManaged(out) : StreamOn(ordinal, out.name);
  }
  out.owner = owner_;
  return out;
}

const Device& TensorArguments::StreamOn(int ordinal, std::string_view name) {
  if (const auto found = streams_.find(ordinal); found != streams_.end()) return found->second;
  const nb::object handle = Interop("stream_handle")(Str(name), stream_, ordinal);
  if (nb::isinstance<Device>(stream_)) return streams_[ordinal] = nb::cast<Device>(stream_);
  return streams_[ordinal] = {ordinal, std::bit_cast<void*>(nb::cast<std::uintptr_t>(handle))};
}

Device TensorArguments::StreamForManaged(const TensorRef& tensor) {
  if (const nb::object ordinal = Interop("stream_device")(stream_); !ordinal.is_none())
    return StreamOn(nb::cast<int>(ordinal), tensor.name);
  const nb::object handle = Interop("stream_handle")(Str(tensor.name), stream_, nb::none());
  auto* const stream = std::bit_cast<void*>(nb::cast<std::uintptr_t>(handle));
  return {device::DeviceForManaged(tensor.data, stream), stream};
}

bool TensorArguments::ReadDirectly(nb::handle object, TensorRef& out, bool for_writing) {
  if (IsPlainTorchTensor(object)) {
    ReadTorch(object, out, for_writing);
    return true;
  }
  bool writable = true;
  if (nb::isinstance<Tensor>(object)) {
    const auto& tensor = nb::cast<const Tensor&>(object);
    std::string name = std::move(out.name);
    out =
        internal::Access::IsOnGpu(tensor) ? WithoutGil([&] { return tensor.Ref(); }) : tensor.Ref();
    out.name = std::move(name);
    writable = tensor.writable();
  } else if (nb::isinstance<Buffer>(object)) {
    const auto& buffer = nb::cast<const Buffer&>(object);
    out = buffer.Ref(out.name);
    writable = internal::IsWritable(buffer);
  } else if (!ReadNdarray(object, out, writable) && !ReadCapsule(object, out, writable)) {
    return false;
  }
  if (for_writing && !writable) RefuseTensor(out.name, "its target is read-only");
  keep_alive_.append(object);
  return true;
}

void TensorArguments::ReadTorch(nb::handle tensor, TensorRef& out, bool for_writing) {
  TorchMemory memory = ReadTorchTensor(tensor, out);
  if (memory.is_lazy) {
    if (for_writing)
      RefuseTensor(out.name, "a lazily conjugated or negated tensor cannot be a target");
    // This comes after the check of the storage, since torch would read past the end of a short
    // one.
    memory = ReadTorchTensor(Interop("resolve_lazy")(Str(out.name), tensor, stream_), out);
  }
  if (for_writing) MarkTorchTensorWritten(tensor);
  keep_alive_.append(memory.storage);
}

}  // namespace tensorferry::python
