// Copies and pins of the caller's own memory.

#include "core/convert.h"
#include "core/gil.h"
#include "core/operands.h"
#include "device/geometry.h"
#include "tensorferry/copy.h"
#include "tensorferry/pin.h"

namespace tensorferry::python {
namespace {

class Pinned {
 public:
  Pinned(nb::handle buffer, nb::handle cuda_device) : operands_(std::in_place, nb::none()) {
    const TensorRef tensor = operands_->Source("to pin", buffer);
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
  ~Pinned() { Close(); }
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;

  void Close() {
    if (!pin_) return;
    ResetWithoutGil(pin_);
    operands_.reset();
  }

  const std::optional<Pin>& pin() const { return pin_; }

 private:
  std::optional<Operands> operands_;
  std::optional<Pin> pin_;
};

Copy CopyBetween(nb::handle source, nb::handle out, nb::handle stream, nb::handle timeout) {
  Operands operands(stream);
  const TensorRef from = operands.Source("source", source);
  const TensorOut to = operands.Target("out", out);
  const std::optional<Duration> patience = Seconds(timeout);
  return WithoutGil([&] { return CopyTensor(from, to, patience); });
}

}  // namespace

void BindMemory(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<Pinned>(module, "Pin")
      .def(nb::init<nb::handle, nb::handle>(), any, any)
      .def("locked", [](const Pinned& self) { return self.pin() && self.pin()->locked(); })
      .def("registered", [](const Pinned& self) { return self.pin() && self.pin()->registered(); })
      .def("reason",
           [](const Pinned& self) {
             return Str(self.pin() ? self.pin()->reason() : "it has been closed");
           })
      .def("close", &Pinned::Close);
  nb::class_<Copy>(module, "Copy")
      .def("done", &Copy::done)
      .def(
          "wait",
          [](const Copy& copy, nb::handle timeout) {
            const std::optional<Duration> patience = Seconds(timeout);
            WithoutGil([&] { copy.Wait(patience); });
          },
          any)
      .def("on_done", [](const Copy& copy, nb::object callback) {
        copy.OnDone(Posting(std::move(callback)));
      });
  module.def("copy_tensor", CopyBetween, any, any, any, any);
  module.def("know_torch", KnowTorch);
  module.def("dtype_name", [](nb::handle triple) { return Str(ToString(ToDType(triple))); });
}

}  // namespace tensorferry::python
