#include "protocol/session/session_table.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace tensorferry::protocol {
namespace {

// A lost peer's session is kept so that, should it return, it learns exactly what it missed.
constexpr std::size_t kMaxLostSessions = 256;
// Of a forgotten one, just enough is kept to know that something may have been missed.
constexpr std::size_t kMaxForgottenPeers = 16384;

}  // namespace

SessionTable::SessionTable(Context& context, Session::Listener& listener)
    : context_(context), listener_(listener), forgotten_(kMaxForgottenPeers, Duration::max()) {}

Session* SessionTable::Find(PeerId peer) const {
  const auto found = sessions_.find(peer);
  return found == sessions_.end() || found->second->state() == PeerState::kGone
             ? nullptr
             : found->second.get();
}

Session* SessionTable::Find(PeerId peer, std::uint64_t epoch) const {
  Session* session = Find(peer);
  return session != nullptr && session->epoch() == epoch ? session : nullptr;
}

Session& SessionTable::Open(const Profile& peer) {
  auto fresh = std::make_unique<Session>(context_, peer, ++last_epoch_, listener_);
  Session& session = *fresh;
  sessions_[session.id()] = std::move(fresh);
  if (forgotten_.Find(std::to_string(session.id())) != nullptr) session.SuspectLoss(kWasForgotten);
  context_.host.OnPeer(session.profile(), PeerState::kOpening, {});
  return session;
}

void SessionTable::Connect(const Profile& peer) {
  Session* session = Find(peer.peer.instance);
  ++context_.activity;
  ++connections_;
  (session != nullptr ? *session : Open(peer)).Reconnected();
}

void SessionTable::Receive(PeerId from, pb::Frame& frame, const Region& bytes) {
  Session* session = Find(from);
  if (session == nullptr) return;
  if (session->IsSupersededBy(frame)) {
    // Lost rather than gone: the connection that brought this frame stays in use.
    session->End(PeerState::kLost, "has forgotten this endpoint");
    session = &Open(session->profile());
    session->SuspectLoss(kForgotUs);
  }
  if (session->Receive(frame, bytes)) ++context_.activity;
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

bool SessionTable::DropGone() {
  if (!std::exchange(any_gone_, false)) return false;
  std::erase_if(sessions_,
                [](const auto& entry) { return entry.second->state() == PeerState::kGone; });
  return true;
}

}  // namespace tensorferry::protocol
