#pragma once

#include <vector>

#include "endpoint/engine.h"
#include "metrics/snapshot.h"

// What an endpoint shows of itself. Each takes its own section.
namespace tensorferry::internal {

std::vector<PeerStatus> ListPeers(Engine& engine);

metrics::Snapshot TakeSnapshot(Engine& engine);

}  // namespace tensorferry::internal
