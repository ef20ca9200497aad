#pragma once

#include <cstdlib>

#include "tensorferry/config.h"

namespace tensorferry::testing {

// Allows RDMA, with the provider that TEST_RDMA_PROVIDER names, or else with one that needs no
// hardware.
inline void UseRdma(Config& config) {
  const char* const provider = std::getenv("TEST_RDMA_PROVIDER");  // NOLINT(concurrency-mt-unsafe)
  config.rdma_provider = provider != nullptr ? provider : "tcp";
  config.paths.push_back(Path::kRdma);
}

}  // namespace tensorferry::testing
