#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "channel/channel.h"

// The release rule: memory lent to a peer is reused only once that peer has released it, or has
// hung up. No timeout ends a loan.
namespace tensorferry::channel {

// A payload's place in its sender's segments, lent to one receiver.
struct Loan {
  struct Run {
    std::uint64_t segment = 0;
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
  };

  std::uint64_t id = 0;
  std::vector<Run> runs;
  bool exclusive = false;
};

struct LoanRange {
  std::uint64_t first = 0;
  std::uint64_t last = 0;
};

// The lender's record of one borrower. Destroying it stands for the hang-up.
class Loans {
 public:
  // Returns the loan's id. They count from 1, and must be described to the borrower in that order.
  std::uint64_t Lend(Region payload);

  // False if none of these was outstanding.
  bool Release(LoanRange range);

  // Null if it has been released.
  const Region* Find(std::uint64_t id) const;

  const std::map<std::uint64_t, Region>& outstanding() const { return outstanding_; }
  std::uint64_t last_id() const { return last_id_; }
  bool empty() const { return outstanding_.empty(); }

 private:
  std::map<std::uint64_t, Region> outstanding_;
  std::uint64_t last_id_ = 0;
};

// The borrower's side. Loans are opened in order, so one that has been passed over can never be
// opened, and is safe to release. That is how loans come back whose descriptors were lost.
class LoanCursor {
 public:
  bool CanOpen(std::uint64_t id) const { return id > passed_; }

  // Moves past `id`, and returns the unopened loans before it, which the caller must release.
  std::optional<LoanRange> Open(std::uint64_t id) {
    const auto skipped = Skip(id - 1);
    passed_ = id;
    return skipped;
  }

  // The same for all up to and including `id`.
  std::optional<LoanRange> Skip(std::uint64_t id) {
    if (id <= passed_) return std::nullopt;
    const LoanRange skipped{passed_ + 1, id};
    passed_ = id;
    return skipped;
  }

 private:
  std::uint64_t passed_ = 0;
};

}  // namespace tensorferry::channel
