#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/fork.h"
#include "base/mutex.h"
#include "memory/arena/mapping.h"
#include "memory/pinning/page_locks.h"
#include "memory/pinning/registrar.h"
#include "memory/pinning/span_table.h"
#include "memory/sizes.h"

namespace tensorferry::memory {

struct Stats;

using Bytes = std::span<std::byte>;

// Whose memory it is: our segment, a peer's segment, or a range of the caller's.
enum class Owner : std::uint8_t { kOwn, kPeer, kUser };

struct PinRequest {
  std::span<const std::byte> range;  // Its pages are locked, and its bytes registered.
  Owner owner = Owner::kUser;
  bool read_only = false;
  // The most that the process's segments, this one included, may pin. kUser is not counted.
  std::uint64_t budget = kUnlimited;
  const std::atomic<bool>* abandon = nullptr;  // Cuts the work short when it becomes true.
  OnPinned on_pinned;
};

// Keeps a range pinned, as far as that was granted. It must not outlive the memory. Making and
// destroying one may take long, and may call the Registrar.
class PinnedRange {
 public:
  // Locks, faults in and registers. A refusal is counted, and logged once. Pages that could not be
  // locked are still registered; a refused registration gives back all that this call took. The
  // pages are faulted in whatever happens.
  explicit PinnedRange(const PinRequest& request);
  ~PinnedRange();
  PinnedRange(const PinnedRange&) = delete;
  PinnedRange& operator=(const PinnedRange&) = delete;

  bool locked() const { return locked_; }
  bool registered() const;  // It can become true later, when registration starts.
  const std::string& refusal() const { return refusal_; }
  bool over_budget() const { return over_budget_; }
  bool registration_refused() const { return registration_refused_; }

 private:
  friend class Pinner;

  Bytes bytes_;
  Owner owner_;
  bool read_only_;
  bool admitted_ = false;
  bool over_budget_ = false;
  bool locked_ = false;
  bool in_a_run_ = false;
  bool registration_refused_ = false;
  std::string refusal_;
  std::shared_ptr<void> other_registration_;
  base::ForkStamp fork_stamp_;
};

// The process's one owner of pinned memory. The driver refuses a registration that overlaps
// another, and a copy that crosses the edge of one. So ranges are registered to the byte, which
// lets neighbours share a page, and those that overlap are registered as one run. Thread-safe.
class Pinner {
 public:
  static Pinner& Get() { return base::PerProcess<Pinner>(); }

  // Registers what is pinned, now and from now on. Only the first call counts.
  void StartRegistering(std::unique_ptr<Registrar> registrar);

  // The span that starts at `address`. While its `use` lives, changing or ending the registration
  // waits. This call itself never waits for the driver.
  HostSpan SpanAt(const std::byte* address) const { return spans_.At(address); }

  // Whether a segment would be within its budget now, and whether one ever was not.
  bool FitsBudget(const PinRequest& request) const;
  bool has_been_over_budget() const { return refusals_[static_cast<int>(Refusal::kBudget)] > 0; }

  // Fills in the figures of pinning, without waiting for any.
  void Report(Stats& stats) const;

 private:
  friend class PinnedRange;

  enum class Refusal : std::uint8_t { kBudget, kLock, kRegistration };
  using Pins = std::vector<const PinnedRange*>;

  // The union of pins that overlap.
  struct Run {
    Pins pins;
    Bytes bytes;
    Owner owner = Owner::kUser;  // A segment's, if the run is one.
    bool read_only = true;
    std::vector<Bytes> registrations;  // One, unless the driver takes it only in pieces.
    Mapping alias;
    bool counts_as_pinned = false;
    std::shared_ptr<UseCount> uses = std::make_shared<UseCount>();
  };

  void Admit(PinnedRange& pin, std::uint64_t budget);
  void Join(PinnedRange& pin);
  void Release(PinnedRange& pin);
  bool IsRegistered(const PinnedRange& pin);

  static std::vector<Run> RunsOf(Pins pins);
  std::vector<Run*> Overlapping(Bytes bytes) TF_REQUIRES(mutex_);
  // Each returns why a registration was refused, if one was.
  std::optional<std::string> Regroup(Bytes bytes, const std::function<void(Pins&)>& change)
      TF_REQUIRES(mutex_);
  std::optional<std::string> Register(Run& run) TF_REQUIRES(mutex_);
  std::optional<std::string> RegisterInPieces(Run& run, Bytes target, std::size_t piece_bytes)
      TF_REQUIRES(mutex_);
  void Erase(Run& run) TF_REQUIRES(mutex_);
  void Leave(PinnedRange& pin) TF_REQUIRES(mutex_);
  void Count(Run& run);
  std::string Refuse(Refusal refusal, std::string why);

  mutable base::Mutex mutex_;  // Not held while faulting in, and never taken by a copy.
  PageLocks locks_ TF_GUARDED_BY(mutex_);
  std::map<const std::byte*, Run> runs_ TF_GUARDED_BY(mutex_);
  SpanTable spans_;
  std::unique_ptr<Registrar> registrar_ TF_GUARDED_BY(mutex_);
  std::uint64_t segment_bytes_ TF_GUARDED_BY(mutex_) = 0;

  std::array<std::atomic<std::uint64_t>, 3> pinned_bytes_{};  // By Owner.
  std::array<std::atomic<std::uint64_t>, 3> refusals_{};      // By Refusal.
  std::atomic<std::uint64_t> locked_bytes_{0};
  std::atomic<std::uint64_t> registered_bytes_{0};
};

}  // namespace tensorferry::memory
