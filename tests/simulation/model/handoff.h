#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>

#include "protocol/host.h"
#include "protocol/loans.h"
#include "simulation/model/memory.h"
#include "simulation/model/world.h"

namespace tensorferry::simulation {

class Process;

// Both ends of one handoff socket, around the real Loans and LoanCursor. It loses nothing and keeps
// its order, but races the frames.
class Handoff {
 public:
  Handoff(World& world, Process& lender, Process& borrower);

  // The lender's end.
  protocol::Loan Lend(Payload slot, bool exclusive);
  bool HasPassed(const protocol::Loan& loan) const;
  std::optional<Payload> Find(const protocol::Loan& loan) const { return loans_.Find(loan.id); }
  void Recall();
  void CloseLender() { loans_ = {}; }

  // The borrower's end. The lender sees a hang-up once it is closed and its last view has gone.
  protocol::Borrowed Open(const protocol::Loan& loan, std::uint64_t size);
  void CloseBorrower() { socket_ = nullptr; }

 private:
  struct Passing {
    bool passed = false;
    bool mapped = false;
  };

  void Release(protocol::LoanRange range, bool skipped);
  void ToLender(World::Event event);

  World& world_;
  Process& lender_;
  Process& borrower_;
  const Duration longest_delay_;
  Lane to_lender_;
  Lane to_borrower_;
  protocol::Loans loans_;
  protocol::LoanCursor cursor_;
  std::map<std::uint64_t, Passing> segments_;
  bool hung_up_ = false;
  std::shared_ptr<void> socket_;
};

}  // namespace tensorferry::simulation
