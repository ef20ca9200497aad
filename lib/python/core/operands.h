#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/bindings.h"
#include "core/mailbox.h"
#include "core/torch_tensors.h"

namespace tensorferry::python {

// The caller's tensors in one call, and the one way in for any tensor from Python. It keeps their
// memory alive, and so does each tensor's `owner`.
class Operands {
 public:
  // `stream` is the call's argument.
  explicit Operands(nb::handle stream) : stream_(stream) {}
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
  // False for what tensorferry._interop must first turn into one of the kinds that this knows.
  bool ReadDirectly(nb::handle object, TensorRef& out, bool for_writing);
  void ReadTorch(nb::handle tensor, TensorRef& out, bool for_writing);
  void* StreamOn(int ordinal, std::string_view name);

  nb::handle stream_;
  std::map<int, void*> streams_;  // By device.
  nb::list kept_;
  std::shared_ptr<Held> owner_ = std::make_shared<Held>(kept_);
};

}  // namespace tensorferry::python
