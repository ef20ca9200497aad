#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tensorferry/endpoint.h"

// For commands that try the library out.
namespace tensorferry::cli {

// `count` bf16 tensors of finite random values, which depend only on the arguments. Each owns its
// memory, which is writable.
std::vector<TensorRef> RandomTensors(std::size_t count, const std::vector<std::int64_t>& shape,
                                     std::uint64_t seed);

// A size from /proc/self/status, such as "VmRSS".
std::uint64_t StatusBytes(const std::string& field);

// Returns once no peer holds any of this endpoint's memory. Throws Timeout or Stopped.
void AwaitReleases(const Endpoint& endpoint);

}  // namespace tensorferry::cli
