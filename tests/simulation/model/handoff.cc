#include "simulation/model/handoff.h"

#include <utility>

#include "simulation/model/process.h"

namespace tensorferry::simulation {

Handoff::Handoff(World& world, Process& lender, Process& borrower)
    : world_(world),
      lender_(lender),
      borrower_(borrower),
      longest_delay_(world.Percent(30) ? 100ms : 1ms),
      socket_(nullptr, [this](void*) {
        ToLender([this] {
          hung_up_ = true;
          loans_ = {};
          lender_.OnHangUp(borrower_.id());
        });
      }) {}

void Handoff::ToLender(World::Event event) {
  lender_.At(to_lender_.Next(world_, longest_delay_), std::move(event));
}

Loan Handoff::Lend(Region slot, bool exclusive) {
  const std::uint64_t segment = lender_.arena().SegmentOf(slot).id;
  if (!segments_.contains(segment)) {
    Passing& passing = segments_[segment] = {world_.Percent(70), world_.Percent(85)};
    if (!passing.passed) {
      ToLender([this, &passing] {
        passing.passed = true;
        if (protocol::Session* session = lender_.node().sessions.Find(borrower_.id()))
          session->outbox().Flush();
      });
    }
  }
  return {loans_.Lend(std::move(slot)), segment, 0, exclusive};
}

bool Handoff::HasPassed(const Loan& loan) const {
  return !hung_up_ && segments_.at(loan.segment).passed;
}

void Handoff::Recall() {
  if (loans_.empty()) return;
  borrower_.At(to_borrower_.Next(world_, longest_delay_), [this, last = loans_.last_id()] {
    if (const auto skipped = cursor_.Skip(last)) Release(*skipped, true);
  });
}

void Handoff::Release(channel::LoanRange range, bool skipped) {
  world_.Count(skipped ? "loan released unopened" : "loan released");
  ToLender([this, range, skipped] {
    world_.Trace("{} has loans {} to {} back from {}", lender_.id(), range.first, range.last,
                 borrower_.id());
    const bool was_lent = loans_.Release(range);
    world_.Require(was_lent || skipped, "promise 1: loan {} of {} ended before its release",
                   range.first, lender_.id());
  });
}

channel::OpenedOffer Handoff::Open(const Loan& loan, std::uint64_t size) {
  if (!cursor_.CanOpen(loan.id)) {
    world_.Count("recall overtook a descriptor");
    throw Expired("its loan was recalled");
  }
  if (const auto skipped = cursor_.Open(loan.id)) Release(*skipped, true);

  const Passing& passing = segments_.at(loan.segment);
  world_.Require(passing.passed, "{} described a segment before passing it", lender_.id());
  Arena::Segment& segment = lender_.arena().segment(loan.segment);
  ++segment.readers;
  std::shared_ptr<void> lease(&segment, [this, id = loan.id, socket = socket_](auto* read) {
    --read->readers;
    if (borrower_.state() != Process::State::kDead) Release({id, id}, false);
  });
  if (passing.mapped) {
    return {.payload = {std::move(lease), segment.data + loan.offset, size},
            .path = Path::kShm,
            .here = true,
            .writable = loan.exclusive};
  }
  world_.Count("loan that had to be pulled");
  return {.payload = {std::move(lease)}, .fallback_reason = "segment_refused"};
}

}  // namespace tensorferry::simulation
