#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>

#include "channel/channel.h"
#include "channel/shm/loans.h"
#include "simulation/model/memory.h"
#include "simulation/model/world.h"

namespace tensorferry::simulation {

// A payload's place in one of its sender's segments.
struct Loan {
  std::uint64_t id = 0;
  std::uint64_t segment = 0;
  std::uint64_t offset = 0;
  bool exclusive = false;
};

class Process;

// Both ends of one handoff socket, around the real Loans and LoanCursor. It loses nothing and keeps
// its order, but races the frames.
class Handoff {
 public:
  Handoff(World& world, Process& lender, Process& borrower);

  // The lender's end.
  Loan Lend(Region slot, bool exclusive);
  bool HasPassed(const Loan& loan) const;
  const Region* Find(const Loan& loan) const { return loans_.Find(loan.id); }
  void Recall();
  void CloseLender() { loans_ = {}; }

  // The borrower's end. The lender sees a hang-up once it is closed and its last view has gone.
  channel::OpenedOffer Open(const Loan& loan, std::uint64_t size);
  void CloseBorrower() { socket_ = nullptr; }

 private:
  struct Passing {
    bool passed = false;
    bool mapped = false;
  };

  void Release(channel::LoanRange range, bool skipped);
  void ToLender(World::Event event);

  World& world_;
  Process& lender_;
  Process& borrower_;
  const Duration longest_delay_;
  OrderedDelay to_lender_;
  OrderedDelay to_borrower_;
  channel::Loans loans_;
  channel::LoanCursor cursor_;
  std::map<std::uint64_t, Passing> segments_;
  bool hung_up_ = false;
  std::shared_ptr<void> socket_;
};

}  // namespace tensorferry::simulation
