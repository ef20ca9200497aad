#include "protocol/session/session_table.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::protocol {
namespace {

// A lost peer's session is kept so that, should it return, it learns exactly what it missed.
constexpr std::size_t kMaxLostSessions = 256;
// Of a forgotten one, just enough is kept to know that something may have been missed.
constexpr std::size_t kMaxForgottenPeers = 16384;

}  // namespace

SessionTable::SessionTable(Context& context, Session::Listener& listener)
    : context_(context), listener_(listener), forgotten_(kMaxForgottenPeers, Duration::max()) {}

Session& SessionTable::Open(const Profile& peer) {
  auto fresh = std::make_unique<Session>(context_, peer, ++last_epoch_, listener_);
  Session& session = *fresh;
  last_found_ = nullptr;
  sessions_[session.id()] = std::move(fresh);
  if (forgotten_.Find(std::to_string(session.id())) != nullptr) session.SuspectLoss(kWasForgotten);
  context_.host.OnPeer(session.profile(), PeerState::kOpening, {});
  return session;
}

void SessionTable::Connect(const Profile& peer) {
  Session* session = Find(peer.peer.instance);
  context_.host.Wake({Topic::Kind::kEverything});
  ++connections_;
  (session != nullptr ? *session : Open(peer)).Reconnected();
}

// The session that a frame with this head is for, or null.
Session* SessionTable::SessionFor(PeerId from, const FrameHead& head) {
  Session* session = Find(from);
  if (session == nullptr || !session->IsSupersededBy(head)) return session;
  // Lost rather than gone: the connection that brought this frame stays in use.
  session->End(PeerState::kLost, "has forgotten this endpoint");
  session = &Open(session->profile());
  session->SuspectLoss(kForgotUs);
  return session;
}

void SessionTable::Receive(PeerId from, pb::Frame& frame, const Region& bytes) {
  if (frame.has_batch()) {
    if (Decode(frame, {reinterpret_cast<const char*>(bytes.data), bytes.size}, decoded_))
      return Receive(from, decoded_);
    return context_.host.OnMalformed(from, "a batch is malformed");
  }
  const FrameHead head = DecodeHead(frame);
  if (Session* session = SessionFor(from, head)) session->Receive(head, frame, bytes);
}

void SessionTable::Receive(PeerId from, const Batch& batch) {
  if (Session* session = SessionFor(from, batch.head)) session->Receive(batch);
}

void SessionTable::End(PeerId peer, PeerState state, std::string why) {
  if (Session* session = Find(peer)) session->End(state, std::move(why));
}

void SessionTable::Tick(Duration pause) {
  for (const auto& [id, session] : sessions_) session->Tick(pause);
  if (sessions_.size() > kMaxLostSessions) ForgetOldestLost();
}

void SessionTable::ForgetOldestLost() {
  std::vector<Session*> lost;
  for (const auto& [id, session] : sessions_) {
    if (session->state() == PeerState::kLost) lost.push_back(session.get());
  }
  std::ranges::sort(lost, std::greater(), &Session::last_heard);
  for (std::size_t i = kMaxLostSessions; i < lost.size(); ++i)
    lost[i]->End(PeerState::kGone, lost[i]->why());
}

void SessionTable::OnGone(const Session& session) {
  any_gone_ = true;
  if (session.MayMissMessages()) forgotten_.Touch(std::to_string(session.id()), context_.now);
}

void SessionTable::DropGone() {
  if (!std::exchange(any_gone_, false)) return;
  last_found_ = nullptr;
  std::erase_if(sessions_,
                [](const auto& entry) { return entry.second->state() == PeerState::kGone; });
}

}  // namespace tensorferry::protocol
