// Tensor and Buffer, and their views for NumPy, torch and DLPack.

#include <fmt/format.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <array>
#include <cstring>

#include "base/text.h"
#include "core/convert.h"
#include "core/dlpack.h"
#include "core/gil.h"
#include "core/ndarrays.h"
#include "core/tensor_arguments.h"
#include "endpoint/access.h"
#include "endpoint/tensors/strings.h"
#include "endpoint/tensors/views.h"
#include "tensorferry/copy.h"
#include "tensorferry/strings.h"

namespace tensorferry::python {
namespace {

using IntPair = std::pair<int, int>;

bool IsWritable(const Tensor& tensor) { return tensor.writable(); }
bool IsWritable(const Buffer& buffer) { return internal::IsWritable(buffer); }

// Whether a consumer that ignores the read-only flag gets a copy. A sent Buffer still gives a view,
// so that a caller who fills it again reads back what it wrote.
bool CopiesByDefault(const Tensor& tensor) { return !tensor.writable(); }
bool CopiesByDefault(const Buffer&) { return false; }

// The capsule holds `holder` and no Python object, so its deleter can run on any thread, at any
// time.
template <typename Managed, typename View, typename Holder>
nb::object Export(const View& view, const void* data, Holder holder, std::uint64_t flags) {
  struct Exported {
    Managed managed;
    Holder holder;
    std::vector<std::int64_t> dimensions;
  };
  const std::span<const std::int64_t> shape = view.shape();
  const std::size_t rank = shape.size();
  auto exported = std::make_unique<Exported>(
      Exported{{}, std::move(holder), std::vector<std::int64_t>(2 * rank + 1)});
  std::int64_t* const extents = exported->dimensions.data();
  std::int64_t stride = 1;
  for (std::size_t i = rank; i-- > 0; stride *= std::max<std::int64_t>(shape[i], 1)) {
    extents[i] = shape[i];
    extents[rank + i] = stride;
  }
  Managed& managed = exported->managed;
  managed.tensor = {.data = const_cast<void*>(data),
                    .rank = static_cast<std::int32_t>(rank),
                    .dtype = view.dtype(),
                    .shape = extents,
                    .strides = extents + rank};
  managed.context = exported.get();
  managed.deleter = [](Managed* self) { delete static_cast<Exported*>(self->context); };
  if constexpr (std::is_same_v<Managed, dlpack::Versioned>) managed.flags = flags;
  nb::object capsule = Checked(PyCapsule_New(&managed, Managed::kCapsule, [](PyObject* self) {
    if (PyCapsule_IsValid(self, Managed::kCapsule) == 0) return;  // A consumer has taken it.
    auto* const unused = static_cast<Managed*>(PyCapsule_GetPointer(self, Managed::kCapsule));
    unused->deleter(unused);
  }));
  exported.release();  // NOLINT(bugprone-unused-return-value): the capsule has it now.
  return capsule;
}

// A tensor in a device arena is copied to the host at its first use there, which takes long.
template <typename View>
void BringToHost(const View& view) {
  if constexpr (std::is_same_v<View, Tensor>) {
    if (internal::Access::IsOnGpu(view)) WithoutGil([&] { view.data(); });
  }
}

template <typename View>
std::uint64_t SizeOf(const View& view) {
  if constexpr (std::is_same_v<View, Tensor>) return view.nbytes();
  return view.bytes().size();
}

template <typename Managed, typename View>
nb::object ExportView(const View& view) {
  BringToHost(view);
  internal::HostView host = internal::ViewOf(view);
  return Export<Managed>(view, host.data, std::move(host.keep),
                         host.writable ? 0 : dlpack::kReadOnly);
}

template <typename Managed, typename View>
nb::object ExportCopy(const View& view) {
  constexpr std::align_val_t kAlignment{256};
  BringToHost(view);
  const std::span<const std::byte> bytes = view.bytes();
  const std::shared_ptr<void> copy(::operator new(bytes.size(), kAlignment),
                                   [](void* block) { ::operator delete(block, kAlignment); });
  if (!bytes.empty()) WithoutGil([&] { std::memcpy(copy.get(), bytes.data(), bytes.size()); });
  return Export<Managed>(view, copy.get(), copy, dlpack::kIsCopy);
}

// The consumer may be torch, which ignores the read-only flag.
template <typename View>
nb::object ToDlpack(const View& view, nb::handle, std::optional<IntPair> max_version,
                    std::optional<IntPair> device, std::optional<bool> copy) {
  if (device && device->first != dlpack::kCpu) {
    throw nb::buffer_error("this tensor is in host memory. Use torch(device) or copy_to");
  }
  const bool versioned = max_version && max_version->first >= 1;
  if (copy.value_or(CopiesByDefault(view))) {
    return versioned ? ExportCopy<dlpack::Versioned>(view) : ExportCopy<dlpack::Legacy>(view);
  }
  if (versioned) return ExportView<dlpack::Versioned>(view);
  if (!IsWritable(view))
    throw nb::buffer_error("DLPack before 1.0 cannot say that this tensor is read-only");
  return ExportView<dlpack::Legacy>(view);
}

template <typename View>
nb::object ArrayOf(nb::pointer_and_handle<View> self, DType dtype,
                   std::span<const std::int64_t> shape) {
  BringToHost(*self.p);
  if constexpr (std::is_same_v<View, Tensor>) {
    if (self.p->writable()) return MakeNdarray(self.p->data(), dtype, shape, true, self.h);
  }
  auto host = std::make_unique<internal::HostView>(internal::ViewOf(*self.p));
  const nb::capsule base(
      host.get(), [](void* held) noexcept { delete static_cast<internal::HostView*>(held); });
  const internal::HostView& view = *host.release();
  return MakeNdarray(view.data, dtype, shape, view.writable, base);
}

template <typename View>
nb::object ToNumpy(nb::pointer_and_handle<View> self, std::optional<bool> copy) {
  nb::object array = ArrayOf(self, self.p->dtype(), self.p->shape());
  return copy.value_or(false) ? array.attr("copy")() : array;
}

template <typename View>
nb::object ToTorch(nb::pointer_and_handle<View> self, nb::handle device, std::optional<bool> copy,
                   nb::handle stream) {
  static nb::handle from_dlpack;
  const View& view = *self.p;
  const bool copies = copy.value_or(CopiesByDefault(view));
  if (device.is_none() && !copies) {
    if (!from_dlpack.is_valid()) from_dlpack = Interop("torch_importer")().release();
    const nb::object capsule = ExportView<dlpack::Legacy>(view);
    if (PyObject* tensor = PyObject_CallOneArg(from_dlpack.ptr(), capsule.ptr()))
      return nb::steal(tensor);
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
    PyErr_Clear();
  }
  return Interop("to_torch")(self.h, device, copy, stream);
}

template <typename View>
nb::object ToRaw(nb::pointer_and_handle<View> self) {
  const std::array shape = {static_cast<std::int64_t>(SizeOf(*self.p))};
  return ArrayOf(self, kUInt8, shape);
}

// A tensor of strings travels as flat bytes, which begin with the shape of the strings.
template <typename View>
std::vector<std::int64_t> LogicalShape(const View& view) {
  if constexpr (std::is_same_v<View, Tensor>) {
    if (view.dtype() == kStrings) {
      std::string_view bytes(static_cast<const char*>(view.data()), view.nbytes());
      return internal::TakeStringsShape(view.name(), bytes);
    }
  }
  return {view.shape().begin(), view.shape().end()};
}

template <typename View>
std::string Describe(const View& view) {
  return fmt::format("{}[{}]", ToString(view.dtype()), fmt::join(LogicalShape(view), ", "));
}

template <typename View>
nb::class_<View> BindView(nb::module_& module, const char* name, const char* doc) {
  return nb::class_<View>(module, name, doc)
      .def_prop_ro("shape", [](const View& view) { return ToTuple(LogicalShape(view)); })
      .def_prop_ro(
          "dtype", [](const View& view) { return Str(ToString(view.dtype())); },
          "Its name, such as 'float32', 'bfloat16' or 'float8_e4m3fn'.")
      .def_prop_ro("nbytes", SizeOf<View>)
      .def_prop_ro(
          "writable", [](const View& view) { return IsWritable(view); },
          "Whether nobody else can read this memory. A Buffer is writable until it is sent.")
      .def("numpy", ToNumpy<View>, nb::arg("copy") = nb::none(),
           "A NumPy view, read-only unless `writable`. bf16 and fp8 need ml_dtypes.")
      .def("torch", ToTorch<View>, nb::arg("device") = nb::none(), nb::arg("copy") = nb::none(),
           nb::arg("stream") = nb::none(),
           "A torch view, or a copy on `device` in the order of `stream`.\n\n"
           "torch has no read-only tensors, so a Tensor that is not `writable` is copied unless\n"
           "copy=False. A write to that view never reaches another reader.")
      .def("raw", ToRaw<View>, "A flat NumPy view of the bytes, for any dtype.")
      .def(
          "__array__",
          [](nb::pointer_and_handle<View> self, nb::handle dtype, std::optional<bool> copy) {
            return Interop("convert_array")(ToNumpy(self, copy), dtype, copy);
          },
          nb::arg("dtype") = nb::none(), nb::arg("copy") = nb::none())
      .def("__dlpack__", ToDlpack<View>, nb::kw_only(), nb::arg("stream") = nb::none(),
           nb::arg("max_version") = nb::none(), nb::arg("dl_device") = nb::none(),
           nb::arg("copy") = nb::none())
      .def("__dlpack_device__", [](const View&) { return IntPair(dlpack::kCpu, 0); });
}

std::size_t RowCount(const Tensor& tensor) {
  const std::vector<std::int64_t> shape = LogicalShape(tensor);
  if (shape.empty()) throw nb::type_error("a 0-d tensor has no rows");
  return shape[0];
}

Tensor SliceOf(const Tensor& tensor, nb::handle rows) {
  if (!nb::isinstance<nb::slice>(rows)) {
    throw nb::type_error("a Tensor takes only [a:b]. Index its numpy() or torch() instead");
  }
  const auto [begin, end, step, count] = nb::borrow<nb::slice>(rows).compute(RowCount(tensor));
  if (step != 1) throw InvalidArgument("a Tensor's slice has no step. Slice its numpy() instead");
  return tensor.Slice(begin, begin + static_cast<std::int64_t>(count));
}

nb::object ToStrings(const Tensor& tensor) {
  const Strings strings = DecodeStrings(tensor);
  nb::list values;
  for (const std::string_view value : strings.values) values.append(ToBytes(value));
  return Interop("object_array")(values, ToTuple(strings.shape));
}

nb::object CopyToTarget(const Tensor& tensor, nb::handle out, nb::handle stream,
                        nb::handle timeout) {
  TensorArguments arguments(stream);
  const TensorOut target = arguments.Target(std::string(tensor.name()), out);
  const std::optional<Duration> limit = Seconds(timeout);
  return Interop("Copy")(WithoutGil([&] { return tensor.CopyTo(target, limit); }));
}

}  // namespace

void BindViews(nb::module_& module) {
  BindView<Tensor>(module, "Tensor",
                   "A received tensor: dense, and read in place.\n\n"
                   "It, and each view of it, keeps its message's memory alive.")
      .def_prop_ro("name", [](const Tensor& tensor) { return Str(tensor.name()); })
      .def("strings", ToStrings, "What was sent as Strings, or as BYTES: an object array of bytes.")
      .def("__len__", RowCount)
      .def("__getitem__", SliceOf, "Rows [a:b], with no copy.")
      .def("copy_to", CopyToTarget, nb::arg("out"), nb::arg("stream") = nb::none(), nb::kw_only(),
           nb::arg("timeout") = nb::none(),
           "Copies into a tensor of this dtype and shape, or scatters into Pages.\n\n"
           "To a GPU the copy is queued in the order of `stream`, and the Copy tells when it ends.")
      .def("__repr__", [](const Tensor& tensor) {
        return Str(fmt::format("<Tensor {} {}>", base::Quote(tensor.name()), Describe(tensor)));
      });
  BindView<Buffer>(
      module, "Buffer",
      "A tensor allocated in the arena. Fill it and send it once; it is read-only from then on.\n\n"
      "The send copies it if a NumPy or torch view of it is still alive.")
      .def("__repr__",
           [](const Buffer& buffer) { return Str("<Buffer " + Describe(buffer) + ">"); });
}

}  // namespace tensorferry::python
