#include "simulation/model/loan_channel.h"

#include <cstring>

#include "simulation/model/process.h"

namespace tensorferry::simulation {
namespace {

class LoanOffer final : public channel::Offer {
 public:
  LoanOffer(const Handoff& handoff, Loan loan) : handoff_(handoff), loan_(loan) {}

  std::string_view channel() const override { return "loan"; }
  std::string_view descriptor() const override {
    return {reinterpret_cast<const char*>(&loan_), sizeof loan_};
  }
  bool ready() const override { return handoff_.HasPassed(loan_); }
  channel::Payload source() const override {
    const Region* lent = handoff_.Find(loan_);
    return {lent, lent != nullptr ? 1U : 0U};
  }

 private:
  const Handoff& handoff_;
  const Loan loan_;
};

}  // namespace

LoanChannel::~LoanChannel() {
  for (const auto& [peer, handoff] : borrowing_) handoff->CloseBorrower();
  for (const auto& [peer, handoff] : lending_) {
    handoff->CloseLender();
    Process& borrower = network_.Find(peer);
    borrower.At(world_.now() + world_.UpTo(1ms),
                [&borrower, lender = own_.id()] { borrower.OnHangUp(lender); });
  }
}

channel::Reach LoanChannel::Connect(const protocol::Profile& peer) {
  Process& other = network_.Find(peer.peer.instance);
  if (other.machine() != own_.machine() || !other.is_running()) return {.usable = false};
  Handoff*& handoff = lending_[other.id()];
  if (handoff == nullptr) handoff = &own_.NewHandoff(other);
  other.loans().borrowing_[own_.id()] = handoff;
  return {.same_node = true};
}

std::optional<Path> LoanChannel::PathFor(const channel::PayloadType& type) const {
  return type.origin == channel::Origin::kSlot ? std::optional(Path::kShm) : std::nullopt;
}

std::shared_ptr<channel::Offer> LoanChannel::MakeOffer(PeerId to, channel::Payload payload,
                                                       bool exclusive) {
  Handoff& handoff = *lending_.at(to);
  return std::make_shared<LoanOffer>(handoff, handoff.Lend(payload.front(), exclusive));
}

channel::OpenedOffer LoanChannel::Open(const channel::ReceivedOffer& offer) {
  Loan loan;
  std::memcpy(static_cast<void*>(&loan), offer.descriptor.data(), sizeof loan);
  return borrowing_.at(offer.id.peer)->Open(loan, offer.size);
}

void LoanChannel::OnRevoke(PeerId peer) {
  if (const auto found = lending_.find(peer); found != lending_.end()) found->second->Recall();
}

}  // namespace tensorferry::simulation
