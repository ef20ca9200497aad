// What a Process does for its Node.

#include <utility>

#include "simulation/model/process.h"

namespace tensorferry::simulation {

using protocol::LandingId;
using protocol::Loan;
using protocol::PeerState;
using protocol::Session;

void Process::Transmit(PeerId to, const pb::Frame& frame) { network_.Carry(id(), to, frame); }

void Process::TransmitChunk(PeerId to, const pb::Frame& frame, Payload bytes) {
  network_.Carry(id(), to, frame, std::move(bytes));
}

bool Process::HasPassed(PeerId to, const Loan& loan) { return lending_.at(to)->HasPassed(loan); }

std::optional<Payload> Process::FindLent(PeerId to, const Loan& loan) {
  return lending_.at(to)->Find(loan);
}

void Process::Recall(PeerId to) {
  if (const auto found = lending_.find(to); found != lending_.end()) found->second->Recall();
}

protocol::Borrowed Process::Borrow(PeerId from, const Loan& loan, std::uint64_t size) {
  return borrowing_.at(from)->Open(loan, size);
}

Session* Process::Pulling(LandingId landing) {
  Session* session = node_->Find(landing.peer, landing.epoch);
  return session != nullptr && session->IsPulling(landing.seq) ? session : nullptr;
}

void Process::FindRoom(LandingId landing, std::uint64_t size, const std::string&) {
  const bool full = !network_.healed() && world_.Percent(15);
  const bool fails = full && world_.Percent(50);
  At(rooms_[landing.peer].Next(world_, full ? kPeerTimeout : 1ms), [this, landing, size, fails] {
    Session* session = Pulling(landing);
    if (session == nullptr) return;
    if (fails) return session->OnNoRoom(landing.seq, Exhausted("there is no room"));
    session->OnRoom(landing.seq, arena_.Reserve(size));
  });
}

void Process::Copy(LandingId landing, Payload from, Payload to) {
  At(copies_.Next(world_, 2ms), [this, landing, from = std::move(from), to = std::move(to)] {
    CopyChunk(from, to);
    if (Session* session = Pulling(landing)) session->OnCopied(landing.seq, to.size);
  });
}

void Process::Serve(protocol::Grant grant) {
  if (world_.Percent(70)) return Reply(grant);
  At(world_.now() + world_.UpTo(20ms),
     [this, grant = std::move(grant)]() mutable { Reply(grant); });
}

void Process::Reply(protocol::Grant& grant) {
  Session* session = Usable(grant.reader);
  if (session == nullptr || session->epoch() != grant.epoch) {
    return node_->Deny(grant, PeerLost("the owner lost touch with the reader"));
  }
  node_->Reply(*session, grant,
               Address(grant.reader, std::exchange(grant.parcel, {}), grant.exclusive));
}

void Process::OnPeer(const protocol::Profile& peer, PeerState state, std::string_view why) {
  constexpr std::array<std::string_view, 4> kStates = {"peer opening", "peer up", "peer lost",
                                                       "peer gone"};
  Process& other = network_.Find(peer.peer.instance);
  const std::string_view situation = kStates.at(static_cast<std::size_t>(state));
  world_.Trace("{} sees {} as {} {}", id(), other.id(), situation, why);
  world_.Count(why == protocol::kHasClosed ? "goodbye" : situation);
  if (why == protocol::kHasClosed) {
    world_.At(world_.now(), [this, &other, epoch = node_->sessions().at(other.id())->epoch()] {
      ledger_.OnGoodbye(id(), other.id(), epoch);
    });
  }
  if (state == PeerState::kOpening) have_been_up_.erase(other.id());
  if (state == PeerState::kUp) have_been_up_.insert(other.id());
  if (state != PeerState::kOpening || other.machine_ != machine_ || !other.node_) return;
  std::unique_ptr<Handoff>& handoff = lending_[other.id()];
  if (!handoff) handoff = std::make_unique<Handoff>(world_, *this, other);
  other.borrowing_[id()] = handoff.get();
}

void Process::OnReceived(const protocol::InboundMessage& letter) {
  const protocol::Parcel& parcel = letter.parcel;
  world_.Trace("{} receives payload {}", id(), parcel.contents->meta);
  world_.Require(parcel.payload.size == parcel.contents->layout.end() &&
                     Shows(parcel.payload, TagOf(*parcel.contents)),
                 "promise 1: payload {} reached {} with other bytes", parcel.contents->meta, id());
  if (letter.call == 0) ledger_.OnArrived(id(), letter);
}

void Process::OnLateFailure(const protocol::EntryId& message, const Error& error) {
  if (error.code() == ErrorCode::kExpired) return world_.Count("expiry reported to the sender");
  world_.Count("unread message reported to the sender");
  world_.Require(error.code() == ErrorCode::kPeerLost, "a delivered message failed: {}",
                 error.what());
  ledger_.OnLateFailure(id(), message);
}

void Process::OnMalformed(const Peer& from, std::string_view why) {
  world_.Require(false, "{} refused a sound frame of {}: {}", id(), from.instance, why);
}

}  // namespace tensorferry::simulation
