#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tensorferry/endpoint.h"

// Small helpers that bench, soak and demo share.
namespace tensorferry::diagnostics {

// `count` bf16 tensors of finite random values, which depend only on the arguments. Each owns its
// memory, which is writable.
std::vector<TensorRef> RandomTensors(std::size_t count, const std::vector<std::int64_t>& shape,
                                     std::uint64_t seed);

// The path that the library prefers between two endpoints of one node, if `paths` forbids none. It
// connects two for a moment, and asks.
Path PreferredPath(Config config);

// A size from /proc/self/status, such as "VmRSS".
std::uint64_t StatusBytes(const std::string& field);

// Returns once no peer holds any of this endpoint's memory. Throws Timeout or Stopped.
void AwaitReleases(const Endpoint& endpoint);

}  // namespace tensorferry::diagnostics
