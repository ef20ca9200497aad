// What a Process does for its Node and its channels.

#include <utility>

#include "simulation/model/process.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::simulation {

using protocol::PeerState;
using protocol::Session;

void Process::Transmit(PeerId to, const pb::Frame& frame, const Region* bytes) {
  network_.Carry(id(), to, frame, bytes != nullptr ? *bytes : Region());
}

void Process::Transmit(PeerId to, const protocol::Batch& batch) {
  world_.Count(batch.messages.size() == 1 ? "batch of one" : "batch of several");
  pb::Frame frame;
  protocol::Encode(batch, frame);
  const Region text = Region::OnHeap(batch.text_bytes());
  batch.WriteText(text.data);
  network_.Carry(id(), to, frame, text);
}

void Process::FindRoom(RoomRequest request) {
  const bool full = !network_.healed() && world_.Percent(15);
  const bool fails = full && world_.Percent(50);
  const Time when = world_.now() + world_.UpTo(full ? kPeerTimeout : 1ms);
  if (request.on_heap) world_.Count("room found out of turn");
  At(when, [this, request = std::move(request), fails] {
    if (!request.is_wanted()) return;
    if (fails) return request.done({}, Exhausted("there is no room"));
    request.done(arena_.Reserve(request.size), std::nullopt);
  });
}

void Process::RunInBackground(const std::string& /*queue*/, std::function<void()> work,
                              std::function<void()> then) {
  At(copies_.Next(world_, 2ms), [work = std::move(work), then = std::move(then)] {
    work();
    then();
  });
}

void Process::CountFallback(std::string_view reason, std::uint64_t /*count*/) {
  if (reason == "remote_read_failed") world_.Count("read that fell back to chunks");
}

void Process::Serve(protocol::Grant grant) {
  if (world_.Percent(70)) return Reply(grant);
  At(world_.now() + world_.UpTo(20ms),
     [this, grant = std::move(grant)]() mutable { Reply(grant); });
}

void Process::Reply(protocol::Grant& grant) {
  Session* session = Usable(grant.reader);
  if (session == nullptr || session->epoch() != grant.epoch) {
    return node_->ticket_replies.Deny(grant, PeerLost("the owner lost touch with the reader"));
  }
  node_->ticket_replies.Reply(
      *session, grant,
      Prepare(grant.reader, {grant.header, std::exchange(grant.payload, {})}, grant.exclusive));
}

void Process::OnPeer(const protocol::Profile& peer, PeerState state, std::string_view why) {
  constexpr std::array<std::string_view, 4> kStates = {"peer opening", "peer up", "peer lost",
                                                       "peer gone"};
  Process& other = network_.Find(peer.peer.instance);
  const std::string_view situation = kStates.at(static_cast<std::size_t>(state));
  world_.Trace("{} sees {} as {} {}", id(), other.id(), situation, why);
  world_.Count(why == protocol::kHasClosed ? "goodbye" : situation);
  if (why == protocol::kHasClosed) {
    world_.At(world_.now(), [this, &other, epoch = node_->sessions.all().at(other.id())->epoch()] {
      ledger_.OnGoodbye(id(), other.id(), epoch);
    });
  }
  if (state == PeerState::kOpening) have_been_up_.erase(other.id());
  if (state == PeerState::kUp) have_been_up_.insert(other.id());
  if (state == PeerState::kOpening) channels_.Connect(peer);
  if (state == PeerState::kGone) channels_.Disconnect(other.id());
}

void Process::OnReceived(const protocol::InboundMessage& message) {
  world_.Trace("{} receives payload {}", id(), message.header->meta);
  world_.Require(message.payload.size == message.header->layout.end() &&
                     Shows(message.payload, TagOf(*message.header)),
                 "promise 1: payload {} reached {} with other bytes", message.header->meta, id());
  if (message.call == 0) ledger_.OnArrived(id(), message);
}

void Process::OnLateFailure(const protocol::EntryId& message, const Error& error) {
  if (error.code() == ErrorCode::kExpired) return world_.Count("expiry reported to the sender");
  world_.Count("unread message reported to the sender");
  world_.Require(error.code() == ErrorCode::kPeerLost, "a delivered message failed: {}",
                 error.what());
  ledger_.OnLateFailure(id(), message);
}

void Process::OnMalformed(PeerId from, std::string_view why) {
  world_.Require(false, "{} refused a sound frame of {}: {}", id(), from, why);
}

}  // namespace tensorferry::simulation
