#pragma once

#include <functional>
#include <string_view>

#include "protocol/messages.h"

namespace tensorferry::transport {

// `from` is 0 when the sender is not known.
using OnPeerMalformed = std::function<void(protocol::PeerId from, std::string_view why)>;

}  // namespace tensorferry::transport
