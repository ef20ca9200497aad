#pragma once

#include "core/bindings.h"

// The one place that finds a torch tensor's memory. It does not use DLPack, whose export by torch
// drops lazy conjugation and negation, renames sub-byte dtypes and never checks the storage.
namespace tensorferry::python {

// `dtypes` maps each torch dtype that can be carried to its (code, bits, lanes).
void RegisterTorch(nb::handle torch, const nb::dict& dtypes);

// Whether this is exactly a torch.Tensor or a Parameter. Always false before RegisterTorch.
bool IsPlainTorchTensor(nb::handle object);

struct TorchMemory {
  // Keeps the memory alive, even if `tensor.data = ...` gives the tensor other memory.
  nb::object storage;
  // Whether the tensor's values are the conjugates or the negatives of those in memory.
  bool is_lazy = false;
};

// Fills in `out` for a plain tensor. Throws InvalidArgument, with `out.name`, unless its dtype and
// device can be carried and its storage holds every element.
TorchMemory ReadTorchTensor(nb::handle tensor, TensorRef& out);

// Tells autograd that the tensor changes in place, as torch's own `copy_` does.
void MarkTorchTensorWritten(nb::handle tensor);

}  // namespace tensorferry::python
