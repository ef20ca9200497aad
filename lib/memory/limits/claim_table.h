#pragma once

#include <cstdint>
#include <string>

#include "io/fd.h"
#include "io/run_dir.h"

namespace tensorferry::memory {

// How much of one file system each live endpoint of a node has claimed or, with `auto`, has taken.
// An entry is the name of an empty file in run_dir, `<stem>.<kind>-<device>-<bytes>`, which can be
// made even when the tmpfs is full. Not thread-safe.
class ClaimTable {
 public:
  enum class Kind : std::uint8_t { kClaim, kAuto };

  struct Totals {
    std::uint64_t claimed_bytes = 0;
    std::uint64_t claimants = 0;
    std::uint64_t auto_bytes = 0;
  };

  // The node's one lock for claims and growth. Its holder may be stopped, so after a bounded wait
  // we go on without it.
  class Lock {
   public:
    explicit Lock(ClaimTable& claims);
    ~Lock();
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;

   private:
    io::Fd dir_;
  };

  ClaimTable(const io::RunDir& run_dir, std::string stem, std::uint64_t device);
  ~ClaimTable();
  ClaimTable(const ClaimTable&) = delete;
  ClaimTable& operator=(const ClaimTable&) = delete;

  // The totals of all the other endpoints.
  Totals Others() const;

  // Replaces our entry. Others can miss an entry that changes, unless both sides hold the Lock.
  void Record(Kind kind, std::uint64_t bytes);

 private:
  std::string Suffix(Kind kind) const;

  const io::RunDir& run_dir_;
  std::string stem_;
  std::uint64_t device_;
  std::string entry_;
  bool lock_is_stuck_ = false;
};

}  // namespace tensorferry::memory
