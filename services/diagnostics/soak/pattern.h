#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tensorferry/endpoint.h"

namespace tensorferry::diagnostics::soak {

// A message's meta, from which its every byte can be worked out.
struct PatternSpec {
  std::uint64_t seed = 0;
  std::uint64_t words = 0;
  std::string ticket;  // Of more tensors, to be fetched.

  std::string Encode() const;
  static PatternSpec Decode(const std::string& meta);
};

void Fill(const PatternSpec& pattern, std::uint64_t* words);

// Splits the filled `words` into a few tensors.
std::vector<TensorRef> SplitIntoTensors(const PatternSpec& pattern, const std::uint64_t* words);

// Whether the message's tensors, end to end, are what its PatternSpec says.
bool IsIntact(const Message& message);

}  // namespace tensorferry::diagnostics::soak
