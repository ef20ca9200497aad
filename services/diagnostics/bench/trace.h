#pragma once

#include <cstdint>
#include <string>

#include "tensorferry/config.h"

namespace tensorferry::diagnostics::bench {

// Replays a file of requests as transfers of KV caches, of which the largest has `largest` bytes,
// and prints the result.
void ReplayTrace(const std::string& path, std::uint64_t largest, const Config& config,
                 bool as_json);

}  // namespace tensorferry::diagnostics::bench
