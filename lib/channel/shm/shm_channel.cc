#include "channel/shm/shm_channel.h"

#include <sys/socket.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "base/text.h"
#include "protocol/limits.h"
#include "tensorferry/wire/v1/wire.pb.h"
#include "transport/address.h"
#include "transport/sockets.h"

namespace tensorferry::channel {
namespace {

// A hang-up can overtake the peer's last frames, which travel through ZeroMQ's thread. So its
// session ends only after this much silence.
constexpr Duration kSilenceAfterHangUp = std::chrono::milliseconds(50);

constexpr Duration kRetryInterval = std::chrono::milliseconds(50);

std::string EncodeLoan(const Loan& loan) {
  pb::Loan out;
  out.set_id(loan.id);
  out.set_exclusive(loan.exclusive);
  if (loan.runs.size() == 1) {
    out.set_segment(loan.runs.front().segment);
    out.set_offset(loan.runs.front().offset);
    return out.SerializeAsString();
  }
  for (const Loan::Run& run : loan.runs) {
    for (const std::uint64_t number : {run.segment, run.offset, run.size}) out.add_runs(number);
  }
  return out.SerializeAsString();
}

Loan DecodeLoan(const ReceivedOffer& offer) {
  pb::Loan in;
  if (!in.ParseFromArray(offer.descriptor.data(), static_cast<int>(offer.descriptor.size())) ||
      in.runs_size() % 3 != 0 || std::cmp_greater(in.runs_size() / 3, protocol::kMaxTensors)) {
    throw Corrupt("its loan is malformed");
  }
  Loan loan{.id = in.id(), .exclusive = in.exclusive()};
  for (int i = 0; i < in.runs_size(); i += 3)
    loan.runs.push_back({in.runs(i), in.runs(i + 1), in.runs(i + 2)});
  if (loan.runs.empty()) loan.runs.push_back({in.segment(), in.offset(), offer.size});
  return loan;
}

}  // namespace

// The loan holds the payload, not the offer, since it lasts until the receiver releases it. With no
// lender the peer has hung up, and its session is about to end.
class ShmChannel::LoanOffer final : public Offer {
 public:
  LoanOffer(const ShmChannel& channel, PeerId to, Loan loan)
      : channel_(channel), to_(to), loan_(std::move(loan)), descriptor_(EncodeLoan(loan_)) {}

  std::string_view channel() const override { return channel_.traits().name; }
  std::string_view descriptor() const override { return descriptor_; }

  bool ready() const override {
    const Lender* lender = channel_.LenderTo(to_);
    return lender != nullptr && std::ranges::all_of(loan_.runs, [&](const Loan::Run& run) {
             return lender->HasPassed(run.segment);
           });
  }

  Payload source() const override {
    const Lender* lender = channel_.LenderTo(to_);
    const Region* lent = lender != nullptr ? lender->loans().Find(loan_.id) : nullptr;
    return lent != nullptr ? lent->runs() : Payload();
  }

 private:
  const ShmChannel& channel_;
  const PeerId to_;
  const Loan loan_;
  const std::string descriptor_;
};

ShmChannel::ShmChannel(const Resources& resources)
    : Channel({.name = "shm", .lends = true}),
      resources_(resources),
      host_(resources.host),
      listener_(resources.presence.ListenAsInstance(kHandoffSuffix)),
      listener_watch_(resources.poller, listener_.get(), false, [this] { Accept(); }) {
  for (const char* reason : {"remote", "handoff_failed", "forbidden", "segment_refused"})
    host_.CountFallback(reason, 0);
}

Reach ShmChannel::Connect(const Profile& peer) {
  const int error = ConnectLender(peer);
  if (error == ENOENT)
    return {.usable = false, .reason = "remote", .detail = "it does not share this run_dir"};
  if (error != 0) {
    return {.usable = false,
            .reason = "handoff_failed",
            .detail = "its handoff socket gave " + base::FormatErrno(error),
            .is_fault = true};
  }
  const bool allowed_here = host_.self().paths.Has(Path::kShm);
  if (allowed_here && peer.paths.Has(Path::kShm)) return {.same_node = true};
  return {.same_node = true,
          .reason = "forbidden",
          .detail = allowed_here ? "its `paths` setting forbids shm"
                                 : "the `paths` setting here forbids shm"};
}

// The socket's name holds the peer's random instance number, and only this user can enter its
// directory. So a connection proves that the peer shares this kernel, whatever the host names say.
int ShmChannel::ConnectLender(const Profile& profile) {
  const PeerId peer = profile.peer.instance;
  if (lenders_.contains(peer)) return 0;
  io::Fd socket = transport::ConnectUnix(resources_.presence.run_dir(),
                                         transport::InstanceStem(peer).append(kHandoffSuffix));
  if (!socket) return errno;
  if (!transport::IsOwnUser(socket)) return EACCES;
  try {
    auto lender = std::make_unique<Lender>(
        std::move(socket), host_.self().peer.instance, resources_.poller,
        [this, peer] { PumpLender(peer); },
        [this, peer](std::string_view why) { host_.OnMalformed(peer, why); });
    if (host_.self().ring && profile.ring) lender->OfferRings(resources_.rings, peer);
    lenders_.emplace(peer, std::move(lender));
  } catch (const Exhausted&) {
    return ENOSPC;
  }
  return 0;
}

Lender* ShmChannel::LenderTo(PeerId peer) const {
  const auto found = lenders_.find(peer);
  return found == lenders_.end() ? nullptr : found->second.get();
}

std::optional<Path> ShmChannel::PathFor(const PayloadType& type) const {
  if (type.origin != Origin::kSlot) return std::nullopt;
  if (type.kind == MemoryKind::kArena) return Path::kShm;
  if (type.kind == MemoryKind::kSpill) return Path::kFile;
  return std::nullopt;
}

std::shared_ptr<Offer> ShmChannel::MakeOffer(PeerId to, Payload payload, bool exclusive) {
  Lender& lender = *lenders_.at(to);
  Loan loan = lender.Lend(Region::Join(payload), exclusive);
  if (lender.needs_retry()) host_.TickBy(host_.now() + kRetryInterval);
  return std::make_shared<LoanOffer>(*this, to, std::move(loan));
}

OpenedOffer ShmChannel::Open(const ReceivedOffer& offer) {
  const Loan loan = DecodeLoan(offer);
  // The descriptor may have overtaken its segment, or even the connection.
  if (!borrower_of_.contains(offer.id.peer)) {
    Accept();
    for (const auto& [number, borrower] : borrowers_) {
      if (borrower->lender() == 0) PumpBorrower(number);
    }
  }
  const auto found = borrower_of_.find(offer.id.peer);
  if (found == borrower_of_.end()) {
    if (accept_failed_) throw Exhausted("the receiver is out of file descriptors (RLIMIT_NOFILE)");
    throw Corrupt("it names a segment, but its sender has no handoff socket here");
  }
  Borrower& borrower = *borrowers_.at(found->second);
  const auto is_known = [&](const Loan::Run& run) { return borrower.HasSegment(run.segment); };
  if (!std::ranges::all_of(loan.runs, is_known)) PumpBorrower(found->second);
  return borrower.Open(loan, offer.size);
}

void ShmChannel::PumpLender(PeerId peer) {
  Lender& lender = *lenders_.at(peer);
  if (!lender.Pump()) {
    lenders_.erase(peer);
    return OnHangUp(peer);
  }
  if (lender.needs_retry()) host_.TickBy(host_.now() + kRetryInterval);
  host_.OnOfferReady(peer);
}

void ShmChannel::Accept() {
  while (true) {
    io::Fd socket = io::Fd::Open(
        [&] { return ::accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
    if (!socket) {
      accept_failed_ = errno != EAGAIN;
      if (accept_failed_) host_.TickBy(host_.now() + kRetryInterval);
      return;
    }
    if (!transport::IsOwnUser(socket)) {
      host_.OnMalformed(0, "another user connected to the handoff socket");
      continue;
    }
    const std::uint64_t number = ++accepted_;
    borrowers_.emplace(number,
                       std::make_unique<Borrower>(std::move(socket), resources_,
                                                  [this, number] { PumpBorrower(number); }));
    PumpBorrower(number);
  }
}

void ShmChannel::PumpBorrower(std::uint64_t number) {
  Borrower& borrower = *borrowers_.at(number);
  borrower.Pump([&](std::string_view why) { host_.OnMalformed(borrower.lender(), why); });
  if (borrower.lender() != 0) {
    std::uint64_t& newest = borrower_of_[borrower.lender()];
    newest = std::max(newest, number);
  }
  if (!borrower.hung_up()) return;
  host_.TickBy(host_.now());
  if (borrower.lender() != 0 && borrower_of_[borrower.lender()] == number)
    OnHangUp(borrower.lender());
}

void ShmChannel::OnHangUp(PeerId peer) {
  // The host's time is old if this process has been stopped in the middle of a turn.
  hung_up_.emplace(peer, base::Clock::now());
  host_.TickBy(host_.now());
}

void ShmChannel::OnRevoke(PeerId peer) {
  if (Lender* lender = LenderTo(peer)) lender->Recall();
}

void ShmChannel::OnSegmentRetired(std::uint64_t segment) {
  for (const auto& [peer, lender] : lenders_) lender->Retire(segment);
}

void ShmChannel::ForEachLoan(const std::function<void(PeerId, const Region&)>& visit) const {
  for (const auto& [peer, lender] : lenders_) {
    for (const auto& [id, region] : lender->loans().outstanding()) {
      for (const Region& run : region.runs()) visit(peer, run);
    }
  }
}

void ShmChannel::Tick() {
  if (accept_failed_) Accept();
  std::vector<PeerId> retries;
  for (const auto& [peer, lender] : lenders_) {
    if (lender->needs_retry()) retries.push_back(peer);
  }
  for (const PeerId peer : retries) PumpLender(peer);

  EndHungUpPeers();
  std::erase_if(borrowers_, [&](const auto& entry) {
    const Borrower& borrower = *entry.second;
    if (!borrower.hung_up() || HasHungUp(borrower.lender())) return false;
    const auto newest = borrower_of_.find(borrower.lender());
    if (newest != borrower_of_.end() && newest->second == entry.first) borrower_of_.erase(newest);
    return true;
  });
}

void ShmChannel::EndHungUpPeers() {
  for (auto it = hung_up_.begin(); it != hung_up_.end();) {
    const auto [peer, hung_up_at] = *it;
    if (const std::optional<base::Time> heard = host_.LastHeard(peer)) {
      // The upper bound is for a peer that hangs up and talks on.
      const base::Time end = std::clamp(*heard, hung_up_at, hung_up_at + 20 * kSilenceAfterHangUp) +
                             kSilenceAfterHangUp;
      if (host_.now() < end) {
        host_.TickBy(end);
        ++it;
        continue;
      }
      host_.OnPeerDied(peer);
    }
    it = hung_up_.erase(it);
  }
}

std::unique_ptr<Channel> MakeShmChannel(const Resources& resources) {
  return std::make_unique<ShmChannel>(resources);
}

}  // namespace tensorferry::channel
