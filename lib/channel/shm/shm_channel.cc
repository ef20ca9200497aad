#include "channel/shm/shm_channel.h"

#include <sys/socket.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "transport/address.h"
#include "transport/sockets.h"

namespace tensorferry::channel {
namespace {

// A hang-up can overtake the peer's last frames, which travel through ZeroMQ's thread.
constexpr Duration kLastWords = std::chrono::milliseconds(50);

constexpr Duration kRetry = std::chrono::milliseconds(50);

}  // namespace

Handoffs::Handoffs(transport::Presence& presence, io::Poller& poller, protocol::Node& node,
                   memory::Staging& staging, OnPeerMalformed on_malformed)
    : run_dir_(presence.run_dir()),
      poller_(poller),
      node_(node),
      staging_(staging),
      on_malformed_(std::move(on_malformed)),
      listener_(presence.TakeHandoffListener()),
      listener_watch_(poller, listener_.get(), false, [this] { Accept(); }) {}

// The socket's name holds the peer's random instance number, and only this user can enter its
// directory. So a connection proves that the peer shares this kernel, whatever the host names say.
int Handoffs::Connect(protocol::PeerId peer, bool with_ring) {
  if (lenders_.contains(peer)) return 0;
  io::Fd socket = transport::ConnectUnix(run_dir_, transport::HandoffSocketFile(peer));
  if (!socket) return errno;
  if (!transport::IsOwnUser(socket)) return EACCES;
  try {
    lenders_.emplace(
        peer, std::make_unique<Lender>(std::move(socket), node_.self().peer.instance, with_ring,
                                       poller_, [this, peer] { PumpLender(peer); }));
  } catch (const Exhausted&) {
    return ENOSPC;
  }
  rings_changed_ = true;
  return 0;
}

Lender* Handoffs::LenderTo(protocol::PeerId peer) const {
  const auto found = lenders_.find(peer);
  return found == lenders_.end() ? nullptr : found->second.get();
}

protocol::Loan Handoffs::Lend(protocol::PeerId to, const memory::Slot& slot,
                              protocol::Payload payload, bool exclusive) {
  Lender& lender = *lenders_.at(to);
  const protocol::Loan loan = lender.Lend(slot, std::move(payload), exclusive);
  wants_tick_ = wants_tick_ || lender.needs_retry();
  return loan;
}

void Handoffs::PumpLender(protocol::PeerId peer) {
  Lender& lender = *lenders_.at(peer);
  if (!lender.Pump([&](std::string_view why) { on_malformed_(peer, why); })) {
    lenders_.erase(peer);
    rings_changed_ = true;
    return OnHangUp(peer);
  }
  wants_tick_ = wants_tick_ || lender.needs_retry();
  if (protocol::Session* session = node_.Find(peer)) session->Flush();
}

void Handoffs::Accept() {
  while (true) {
    io::Fd socket = io::Fd::Open(
        [&] { return ::accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
    if (!socket) {
      accept_failed_ = errno != EAGAIN;
      wants_tick_ = wants_tick_ || accept_failed_;
      return;
    }
    if (!transport::IsOwnUser(socket)) {
      on_malformed_(0, "another user connected to the handoff socket");
      continue;
    }
    const std::uint64_t number = ++accepted_;
    borrowers_.emplace(number,
                       std::make_unique<Borrower>(std::move(socket), staging_, poller_,
                                                  [this, number] { PumpBorrower(number); }));
    PumpBorrower(number);
  }
}

void Handoffs::PumpBorrower(std::uint64_t number) {
  Borrower& borrower = *borrowers_.at(number);
  borrower.Pump([&](std::string_view why) { on_malformed_(borrower.lender(), why); });
  rings_changed_ = true;
  if (borrower.lender() != 0) {
    std::uint64_t& newest = borrower_of_[borrower.lender()];
    newest = std::max(newest, number);
  }
  if (!borrower.hung_up()) return;
  wants_tick_ = true;
  if (borrower.lender() != 0 && borrower_of_[borrower.lender()] == number)
    OnHangUp(borrower.lender());
}

void Handoffs::OnHangUp(protocol::PeerId peer) {
  hung_up_.emplace(peer, node_.now());
  wants_tick_ = true;
}

protocol::Borrowed Handoffs::Borrow(protocol::PeerId from, const protocol::Loan& loan,
                                    std::uint64_t size) {
  // The descriptor may have overtaken its segment, or even the connection.
  if (!borrower_of_.contains(from)) {
    Accept();
    for (const auto& [number, borrower] : borrowers_) {
      if (borrower->lender() == 0) PumpBorrower(number);
    }
  }
  const auto found = borrower_of_.find(from);
  if (found == borrower_of_.end()) {
    if (accept_failed_) throw Exhausted("the receiver is out of file descriptors (RLIMIT_NOFILE)");
    throw Corrupt("it names a segment, but its sender has no handoff socket here");
  }
  Borrower& borrower = *borrowers_.at(found->second);
  if (!borrower.HasSegment(loan.segment)) PumpBorrower(found->second);
  return borrower.Open(loan, size);
}

void Handoffs::ListRings() {
  std::vector<std::shared_ptr<transport::Ring>> rings;
  for (const auto& [number, borrower] : borrowers_) {
    if (const auto* end = borrower->ring()) rings.emplace_back(end->rings(), &end->rings()->frames);
  }
  for (const auto& [peer, lender] : lenders_) {
    if (const auto* end = lender->ring()) rings.emplace_back(end->rings(), &end->rings()->releases);
  }
  rings_ =
      rings.empty()
          ? nullptr
          : std::make_shared<const std::vector<std::shared_ptr<transport::Ring>>>(std::move(rings));
}

bool Handoffs::ReadRings(bool then_sleep) {
  if (std::exchange(rings_changed_, false)) ListRings();
  if (!rings_) return false;
  const auto has_input = [](const std::shared_ptr<transport::Ring>& ring) {
    return ring->HasInput();
  };
  if (std::ranges::any_of(*rings_, has_input)) {
    for (const auto& [peer, lender] : lenders_) {
      if (lender->ring() == nullptr || !lender->ring()->rings()->releases.HasInput()) continue;
      lender->ReadRing([this, peer = peer](std::string_view why) { on_malformed_(peer, why); });
      rings_changed_ = rings_changed_ || lender->ring() == nullptr;
    }
    for (const auto& [number, borrower] : borrowers_) {
      if (borrower->ring() == nullptr || !borrower->ring()->rings()->frames.HasInput()) continue;
      const protocol::PeerId peer = borrower->lender();
      const auto take = [this, peer](pb::Frame& frame) {
        const bool has_session = node_.Find(peer) != nullptr;
        node_.Receive(peer, frame, {});
        return has_session;
      };
      borrower->ReadRing(take, [this, peer](std::string_view why) { on_malformed_(peer, why); });
      rings_changed_ = rings_changed_ || borrower->ring() == nullptr;
    }
  }
  for (const std::shared_ptr<transport::Ring>& ring : *rings_) ring->WaitForInput(then_sleep);
  return rings_changed_ || (then_sleep && std::ranges::any_of(*rings_, has_input));
}

base::Time Handoffs::Tick() {
  const base::Time now = node_.now();
  base::Time next = base::kNever;
  if (accept_failed_) Accept();
  std::vector<protocol::PeerId> retries;
  for (const auto& [peer, lender] : lenders_) {
    if (lender->needs_retry()) retries.push_back(peer);
  }
  for (const protocol::PeerId peer : retries) PumpLender(peer);
  if (accept_failed_ || !retries.empty()) next = now + kRetry;

  for (auto it = hung_up_.begin(); it != hung_up_.end();) {
    const protocol::Session* session = node_.Find(it->first);
    // The upper bound is for a peer that hangs up and talks on.
    const base::Time end = session == nullptr ? now
                                              : std::clamp(session->last_heard(), it->second,
                                                           it->second + 20 * kLastWords) +
                                                    kLastWords;
    if (now < end) {
      next = std::min(next, end);
      ++it;
      continue;
    }
    node_.End(it->first, protocol::PeerState::kGone, "has died");
    it = hung_up_.erase(it);
  }
  std::erase_if(borrowers_, [&](const auto& entry) {
    const Borrower& borrower = *entry.second;
    if (!borrower.hung_up() || HasHungUp(borrower.lender())) return false;
    const auto newest = borrower_of_.find(borrower.lender());
    if (newest != borrower_of_.end() && newest->second == entry.first) borrower_of_.erase(newest);
    rings_changed_ = true;
    return true;
  });
  wants_tick_ = false;
  return next;
}

}  // namespace tensorferry::channel
