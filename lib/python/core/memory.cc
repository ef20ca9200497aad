// Copies and pins of the caller's own memory.

#include <bit>

#include "core/convert.h"
#include "core/gil.h"
#include "core/tensor_arguments.h"
#include "device/geometry.h"
#include "tensorferry/copy.h"
#include "tensorferry/pin.h"

namespace tensorferry::python {
namespace {

class PinnedBuffer {
 public:
  PinnedBuffer(nb::handle buffer, nb::handle cuda_device) : arguments_(std::in_place, nb::none()) {
    const TensorRef tensor = arguments_->Source("to pin", buffer);
    if (tensor.device) throw InvalidArgument("only host memory can be pinned");
    const device::View view = device::View::Of(tensor);
    view.CheckAsSource();
    const device::Geometry geometry(view);
    std::span<const std::byte> range;
    if (geometry.nbytes() > 0) {
      const auto* const data = static_cast<const std::byte*>(tensor.data);
      range = {data + geometry.lowest(), data + geometry.highest() + 1};
    }
    std::optional<int> ordinal;
    if (!cuda_device.is_none()) ordinal = nb::cast<int>(cuda_device);
    pin_ = WithoutGil([&] { return Pin(range, ordinal); });
  }
  ~PinnedBuffer() { Close(); }
  PinnedBuffer(const PinnedBuffer&) = delete;
  PinnedBuffer& operator=(const PinnedBuffer&) = delete;

  void Close() {
    if (!pin_) return;
    ResetWithoutGil(pin_);
    arguments_.reset();
  }

  const std::optional<Pin>& pin() const { return pin_; }

 private:
  std::optional<TensorArguments> arguments_;
  std::optional<Pin> pin_;
};

Copy CopyBetween(nb::handle source, nb::handle out, nb::handle stream, nb::handle timeout) {
  TensorArguments arguments(stream);
  const TensorRef from = arguments.Source("source", source);
  const TensorOut to = arguments.Target("out", out);
  const std::optional<Duration> limit = Seconds(timeout);
  return WithoutGil([&] { return CopyTensor(from, to, limit); });
}

}  // namespace

void BindMemory(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<PinnedBuffer>(module, "Pin")
      .def(nb::init<nb::handle, nb::handle>(), any, any)
      .def("locked", [](const PinnedBuffer& self) { return self.pin() && self.pin()->locked(); })
      .def("registered",
           [](const PinnedBuffer& self) { return self.pin() && self.pin()->registered(); })
      .def("reason",
           [](const PinnedBuffer& self) {
             return Str(self.pin() ? self.pin()->reason() : "it has been closed");
           })
      .def("close", &PinnedBuffer::Close);
  nb::class_<Copy>(module, "Copy")
      .def("done", &Copy::done)
      .def(
          "wait",
          [](const Copy& copy, nb::handle timeout) {
            const std::optional<Duration> limit = Seconds(timeout);
            WithoutGil([&] { copy.Wait(limit); });
          },
          any)
      .def("on_done", [](const Copy& copy, nb::object callback) {
        copy.OnDone(QueuedCallback(std::move(callback)));
      });
  nb::class_<Device>(module, "StreamMark", "A point in a CUDA stream, from `mark_stream`.")
      .def_ro("device_id", &Device::ordinal);
  module.def("mark_stream", [](int ordinal, std::uintptr_t stream) {
    return WithoutGil([&] { return MarkStream({ordinal, std::bit_cast<void*>(stream)}); });
  });
  module.def("copy_tensor", CopyBetween, any, any, any, any);
  module.def("register_torch", RegisterTorch);
  module.def("dtype_name", [](nb::handle triple) { return Str(ToString(ToDType(triple))); });
}

}  // namespace tensorferry::python
