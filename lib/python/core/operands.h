#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/bindings.h"
#include "core/mailbox.h"

namespace tensorferry::python {

// The caller's tensors in one call. It keeps their memory alive, and so does each tensor's `owner`.
class Operands {
 public:
  // `stream` is the call's argument.
  // `outlasts`: whether host memory is still used after the call.
  explicit Operands(nb::handle stream, bool outlasts = true)
      : stream_(stream), outlasts_(outlasts) {}
  ~Operands();
  Operands(const Operands&) = delete;
  Operands& operator=(const Operands&) = delete;

  // Each throws InvalidArgument, naming the tensor, for what cannot be carried.
  TensorRef Source(std::string name, nb::handle object) {
    return Read(std::move(name), object, false);
  }
  TensorOut Target(std::string name, nb::handle object);
  // From a Mapping by name.
  std::vector<TensorRef> Sources(nb::handle tensors);
  std::vector<TensorOut> Targets(nb::handle tensors);

 private:
  TensorRef Read(std::string name, nb::handle object, bool for_writing);
  bool ReadDirectly(nb::handle object, TensorRef& out, bool& writable);
  bool ReadTorch(nb::handle object, TensorRef& out);
  bool ReadCapsule(nb::handle capsule, TensorRef& out, bool& writable);

  nb::handle stream_;
  bool outlasts_;
  std::map<int, void*> streams_;  // By device.
  nb::list kept_;
  std::shared_ptr<Held> owner_ = std::make_shared<Held>(kept_);
};

// Lets torch's own tensors skip tensorferry._interop from now on.
void KnowTorch(nb::handle tensor_type, nb::handle to_dlpack);

}  // namespace tensorferry::python
