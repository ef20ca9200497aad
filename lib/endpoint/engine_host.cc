// What the Engine does for the protocol.

#include <fmt/core.h>

#include <cstring>
#include <utility>

#include "base/text.h"
#include "device/run_copier.h"
#include "endpoint/access.h"
#include "endpoint/engine.h"
#include "endpoint/tickets/ticketing.h"
#include "protocol/limits.h"

namespace tensorferry::internal {

using protocol::PeerId;
using protocol::PeerState;
using protocol::Session;

void Engine::Transmit(PeerId to, const pb::Frame& frame) {
  const channel::Lender* lender = config_.lane == Lane::kRing ? handoffs_->LenderTo(to) : nullptr;
  if (lender != nullptr && lender->frames() != nullptr) return lender->frames()->Send(frame);
  switchboard_->Transmit(to, frame);
}

void Engine::TransmitChunk(PeerId to, const pb::Frame& frame, protocol::Payload bytes) {
  switchboard_->Transmit(to, frame, &bytes);
}

// With no lender the peer has hung up, and its session is about to end.
bool Engine::HasPassed(PeerId to, const protocol::Loan& loan) {
  const channel::Lender* lender = handoffs_->LenderTo(to);
  return lender != nullptr && lender->HasPassed(loan.segment);
}

std::optional<protocol::Payload> Engine::FindLent(PeerId to, const protocol::Loan& loan) {
  const channel::Lender* lender = handoffs_->LenderTo(to);
  return lender != nullptr ? lender->loans().Find(loan.id) : std::nullopt;
}

void Engine::Recall(PeerId to) {
  // A closing endpoint reuses nothing, so a peer may still open what is on its way.
  if (phase_ >= Phase::kStopping) return;
  if (channel::Lender* lender = handoffs_->LenderTo(to)) lender->Recall();
}

protocol::Borrowed Engine::Borrow(PeerId from, const protocol::Loan& loan, std::uint64_t size) {
  protocol::Borrowed borrowed = handoffs_->Borrow(from, loan, size);
  if (borrowed.path == Path::kInline) ++counters_.fallbacks["segment_refused"];
  return borrowed;
}

bool Engine::WithLanding(protocol::LandingId landing, const std::function<void(Session&)>& step) {
  const EventLoop::Section section(reactor_);
  Session* session = node_.Find(landing.peer, landing.epoch);
  if (session == nullptr || !session->IsPulling(landing.seq)) return false;
  if (step) step(*session);
  return true;
}

void Engine::FindRoom(protocol::LandingId landing, std::uint64_t size,
                      const std::string& request_id) {
  const memory::Request request{.bytes = size,
                                .deadline = base::After(node_.now(), config_.send_timeout),
                                .on_wait = [this, landing] {
                                  if (!WithLanding(landing, nullptr))
                                    throw Cancelled("no longer wanted");
                                }};
  task_queues_.Post(fmt::format("room {}", landing.peer), [this, landing, request, request_id] {
    try {
      request.on_wait();
      auto slot = duplex_staging_.ReserveIncoming(request);
      WithLanding(landing, [&](Session& session) {
        slot->use = {"received", request_id, landing.peer};
        session.OnRoom(landing.seq, PayloadOf(std::exchange(slot, nullptr)));
      });
    } catch (const std::exception& error) {
      WithLanding(landing, [&](Session& session) {
        session.OnNoRoom(landing.seq, Exhausted(error.what()));
      });
    }
  });
}

void Engine::Copy(protocol::LandingId landing, protocol::Payload from, protocol::Payload to) {
  task_queues_.Post("copy", [this, landing, from = std::move(from), to = std::move(to)]() mutable {
    const std::uint64_t size = to.size;
    if (size == protocol::kChunkBytes) {
      // Past the caches, which the kernel and ZeroMQ need for the chunks to come.
      device::RunCopier().Add(to.data, from.data, size);
    } else {
      std::memcpy(to.data, from.data, size);
    }
    from = to = {};
    WithLanding(landing, [&](Session& session) { session.OnCopied(landing.seq, size); });
  });
}

void Engine::Serve(protocol::Grant grant) { ServeGrant(*this, std::move(grant)); }

void Engine::LogRoute(const PeerTable::Entry& entry) {
  const Route& route = entry.route;
  if (!route.reason.empty()) ++counters_.fallbacks[route.reason];
  const auto path = route.best();
  base::Log(!path || route.reason == "handoff_failed" ? LogLevel::kWarning : LogLevel::kInfo,
            "{} reaches {} by {}{}{}", base::Quote(self().name), base::Quote(entry.peer.name),
            path ? ToString(*path) : "no path that both allow", route.detail.empty() ? "" : ": ",
            route.detail);
}

void Engine::OnPeer(const protocol::Profile& profile, PeerState state, std::string_view why) {
  const Peer& peer = profile.peer;
  if (state == PeerState::kOpening) {
    const int error = handoffs_->Connect(peer.instance, node_.self().ring && profile.ring);
    return directory_.Add({.peer = peer,
                           .route = Route::Between(node_.self(), profile, error),
                           .same_node = error == 0,
                           .changed = node_.now()});
  }
  const PeerTable::Entry& entry = *directory_.Find(peer.instance);
  if (state == PeerState::kUp && entry.up_since == 0) {
    LogRoute(entry);
  } else if (state == PeerState::kUp) {
    base::Log(LogLevel::kInfo, "{} is back in touch with {}", base::Quote(self().name),
              base::Quote(peer.name));
  } else if (entry.up && phase_ < Phase::kStopping) {
    base::Log(why == protocol::kHasClosed ? LogLevel::kDebug : LogLevel::kWarning,
              "{} has lost {}, which {}", base::Quote(self().name), base::Quote(peer.name), why);
  }
  directory_.Update(peer.instance, state, why, node_.now());
  if (state == PeerState::kGone) switchboard_->Forget(peer.instance);
}

void Engine::OnReceived(const protocol::InboundMessage& letter) {
  counters_.of(letter.path).received_bytes += letter.parcel.contents->layout.nbytes();
}

void Engine::OnLateFailure(const protocol::EntryId& message, const Error& error) {
  counters_.Count(error);
  deliveries_.OnLateFailure(message, error);
}

void Engine::OnMalformed(const Peer& from, std::string_view why) {
  Refuse(base::Quote(from.name), why);
}

}  // namespace tensorferry::internal
