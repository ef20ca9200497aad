#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "protocol/messages.h"
#include "protocol/wire_fwd.h"

// Between our values and the wire's. Every Decode checks all that it reads, and throws Corrupt.
namespace tensorferry::protocol {

void Encode(const Profile& profile, pb::Hello& out);
// Throws ConfigError for another protocol version.
Profile Decode(const pb::Hello& hello);

void Encode(const OutboundMessage& message, pb::MessageDescriptor& out);
void RequireNames(std::string_view request_id, std::string_view key);
Layout DecodeLayout(const pb::MessageDescriptor& descriptor);
// Takes the meta out of `descriptor`. `decoded` is its layout, if the caller has that already.
std::shared_ptr<const MessageHeader> DecodeHeader(pb::MessageDescriptor& descriptor,
                                                  const Layout* decoded = nullptr);

void Encode(const TicketRequest& request, pb::TicketRequest& out);
TicketRequest Decode(const pb::TicketRequest& request);

void Encode(const Error& error, pb::Failure& out);
// Never throws: an unknown code is read as kCorrupt, and the text is made printable.
Error Decode(const pb::Failure& failure);

Duration DecodeDuration(std::uint64_t nanoseconds);

struct TicketId {
  PeerId owner = 0;
  std::uint64_t id = 0;
  std::string address;
};

std::string EncodeTicket(const TicketId& ticket);
// Throws InvalidArgument, since tickets come from the caller.
TicketId DecodeTicket(std::string_view bytes);

}  // namespace tensorferry::protocol
