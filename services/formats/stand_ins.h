#pragma once

#include <string>
#include <vector>

#include "formats/contents.h"
#include "formats/safetensors_header.h"

// A message can hold what a .safetensors file cannot: names and meta of any bytes, and any dtype.
// Each gets a stand-in, and metadata under "tensorferry." records the original. docs/cli.md lists
// the keys.
namespace tensorferry::formats {

// Tensors and metadata that the format can express.
struct Storable {
  std::vector<TensorRef> tensors;
  Metadata metadata;
  std::vector<std::string> notes;  // For the user: what got a stand-in.
};

Storable MakeStorable(const Contents& contents);

// For when the header would be too large: numbers the tensors, and moves the metadata into one
// more tensor.
Storable MakeStorableWithSmallHeader(const Contents& contents);

// Undoes either. Throws Corrupt if a record is malformed.
Contents Restore(Storable stored);

}  // namespace tensorferry::formats
