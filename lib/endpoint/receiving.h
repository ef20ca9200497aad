#pragma once

#include <optional>

#include "endpoint/engine.h"

namespace tensorferry::internal {

// Endpoint::Recv. At the deadline it throws Timeout if `must_have`, and otherwise returns nothing.
std::optional<Message> Receive(Engine& engine, const RecvOptions& options, base::Time deadline,
                               bool must_have);

// Throws a gap's error, and Corrupt if the checksum fails. Call it with no section: it may read
// the whole payload.
Message OpenLetter(protocol::Letter letter);

}  // namespace tensorferry::internal
