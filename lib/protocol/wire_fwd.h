#pragma once

// Spares our headers the generated one, which is slow to compile.
namespace tensorferry::wire::v1 {
class Bye;
class ChannelFrame;
class Entry;
class Failure;
class Frame;
class Handoff;
class Hello;
class MessageDescriptor;
class ProvisionalOffer;
class Rejection;
class Status;
class TcpSetup;
class TicketReply;
class TicketRequest;
}  // namespace tensorferry::wire::v1

namespace tensorferry {
namespace pb = wire::v1;
}  // namespace tensorferry
