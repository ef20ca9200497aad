#pragma once

#include <cstdint>
#include <string_view>

namespace tensorferry::protocol {

// Something that a call can wait for.
struct Topic {
  enum class Kind : std::uint8_t {
    kProgress,    // An acknowledgement, credit, room in a queue, or a cancel.
    kMessage,     // Any message or gap in the inbox.
    kRequest,     // One of the request `name`, or its cancel.
    kKey,         // One with the key `name`.
    kSender,      // One from the peer `name`.
    kTicketCall,  // The answer to the call `number`.
    kDelivery,    // The outcome of the send `number`.
    kEverything,  // Nobody waits for this. It concerns every wait, as when a peer comes or goes.
  };

  Kind kind = Kind::kProgress;
  std::string_view name;
  std::uint64_t number = 0;
};

}  // namespace tensorferry::protocol
