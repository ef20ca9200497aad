#pragma once

#include <cstdlib>
#include <string>

#include "tensorferry/config.h"

namespace tensorferry::testing {

// The one that TEST_RDMA_PROVIDER names, or else one that needs no hardware.
inline std::string RdmaProvider() {
  const char* const provider = std::getenv("TEST_RDMA_PROVIDER");  // NOLINT(concurrency-mt-unsafe)
  return provider != nullptr ? provider : "tcp";
}

inline void UseRdma(Config& config) {
  config.rdma_provider = RdmaProvider();
  config.paths.push_back(Path::kRdma);
}

}  // namespace tensorferry::testing
