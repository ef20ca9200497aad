#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/bindings.h"
#include "core/event_queue.h"
#include "core/torch_tensors.h"

namespace tensorferry::python {

// Reads the tensors that one call was given. Every tensor from Python comes in through this class.
// Their memory stays alive as long as this object, or the `owner` of any of them, does.
class TensorArguments {
 public:
  // `stream` is the call's argument.
  explicit TensorArguments(nb::handle stream) : stream_(stream) {}
  ~TensorArguments();
  TensorArguments(const TensorArguments&) = delete;
  TensorArguments& operator=(const TensorArguments&) = delete;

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
  // Returns false if tensorferry._interop must convert the object first.
  bool ReadDirectly(nb::handle object, TensorRef& out, bool for_writing);
  void ReadTorch(nb::handle tensor, TensorRef& out, bool for_writing);
  const Device& StreamOn(int ordinal, std::string_view name);
  Device StreamForManaged(const TensorRef& tensor);

  nb::handle stream_;
  std::map<int, Device> streams_;  // By device.
  nb::list keep_alive_;
  std::shared_ptr<ObjectRef> owner_ = std::make_shared<ObjectRef>(keep_alive_);
};

}  // namespace tensorferry::python
