#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tensorferry/endpoint.h"

namespace tensorferry::soak {

// A message's meta, from which its every byte can be worked out.
struct Label {
  std::uint64_t seed = 0;
  std::uint64_t words = 0;
  std::string ticket;  // Of more tensors, to be fetched.

  std::string Encode() const;
  static Label Decode(const std::string& meta);
};

void Fill(const Label& label, std::uint64_t* words);

// `words`, as filled, cut into a few tensors.
std::vector<TensorRef> Cut(const Label& label, const std::uint64_t* words);

// Whether the message's tensors, end to end, are what its label says.
bool IsIntact(const Message& message);

}  // namespace tensorferry::soak
