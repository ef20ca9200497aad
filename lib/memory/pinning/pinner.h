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
#include "memory/pinning/pages.h"
#include "memory/pinning/registrar.h"
#include "memory/pinning/use_count.h"
#include "memory/sizes.h"

namespace tensorferry::memory {

struct Stats;

// Whose memory it is: our segment, a peer's segment, or a range of the caller's.
enum class Owner : std::uint8_t { kOwn, kPeer, kUser };

struct PinRequest {
  std::span<const std::byte> range;  // Widened to whole pages.
  Owner owner = Owner::kUser;
  bool read_only = false;
  // The most that the process's segments, this one included, may pin. kUser is not counted.
  std::uint64_t budget = kUnlimited;
  const std::atomic<bool>* abandon = nullptr;  // Cuts the work short when it becomes true.
};

// Host memory up to the next edge of a registration. One device copy may not cross such an edge.
struct HostSpan {
  bool Covers(const std::byte* address) const {
    return address >= begin && static_cast<std::uint64_t>(address - begin) < size;
  }

  const std::byte* begin = nullptr;
  std::uint64_t size = 0;
  // The same bytes where they are registered, or null. For a segment it is a second mapping, so
  // that callers' own copies from their views are never asynchronous.
  std::byte* registered = nullptr;
  bool read_only = false;
  std::shared_ptr<void> use;  // Set if they are registered.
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

  // These describe the whole range, as of the constructor's end.
  bool locked() const { return locked_; }
  bool registered() const { return registered_; }
  const std::string& refusal() const { return refusal_; }
  bool registration_refused() const { return registration_refused_; }

 private:
  friend class Pinner;

  Pages pages_;
  Owner owner_;
  bool admitted_ = false;
  bool locked_ = false;
  bool registered_ = false;
  bool registration_refused_ = false;
  std::string refusal_;
  base::ForkStamp fork_stamp_;
};

// The process's one owner of pinned pages. Neither locks nor registrations nest, so it cuts
// overlapping ranges into runs and counts the references to each. Thread-safe.
class Pinner {
 public:
  static Pinner& Get() { return base::PerProcess<Pinner>(); }

  // Registers what is pinned, now and from now on. Only the first call counts.
  void StartRegistering(std::unique_ptr<Registrar> registrar);

  // The span that starts at `address`. While its `use` lives, cutting or ending the registration
  // waits.
  HostSpan SpanAt(const std::byte* address) const;

  // The present state of all the pages of a live PinnedRange.
  struct State {
    bool locked = false;
    bool registered = false;
  };
  State StateOf(Pages pages);

  // Fills in the figures of pinning, without waiting for any.
  void Report(Stats& stats) const;

 private:
  friend class PinnedRange;

  enum class Refusal : std::uint8_t { kBudget, kLock, kRegistration };

  struct Run {
    Pages pages;
    Owner owner = Owner::kUser;  // The owner of the first PinnedRange over it.
    bool read_only = false;
    std::uint64_t references = 0;
    bool locked = false;
    Pages registered;
    Mapping alias;
    std::shared_ptr<UseCount> uses = std::make_shared<UseCount>();
  };
  using Runs = std::map<const std::byte*, Run>;

  std::vector<Pages> Acquire(PinnedRange& pin, const PinRequest& request);
  void Complete(PinnedRange& pin, const std::vector<Pages>& newly_locked, bool faulted);
  void Release(const PinnedRange& pin);

  void Drain(Pages pages, const std::function<bool(const Run&)>& affected) TF_REQUIRES(mutex_);
  void Cover(const PinnedRange& pin, bool read_only) TF_REQUIRES(mutex_);
  void CutAt(const std::byte* address) TF_REQUIRES(mutex_);
  std::vector<Run*> Within(Pages pages) TF_REQUIRES(mutex_);
  static State StateOf(const std::vector<Run*>& runs);
  std::optional<std::string> Register(Run& run) TF_REQUIRES(mutex_);
  void Unregister(Run& run) TF_REQUIRES(mutex_);
  void Unlock(Run& run) TF_REQUIRES(mutex_);
  void SetState(Run& run, bool locked, Pages registered) TF_REQUIRES(mutex_);
  std::string Refuse(Refusal refusal, std::string why);

  mutable base::Mutex mutex_;  // Not held while faulting in.
  Runs runs_ TF_GUARDED_BY(mutex_);
  std::unique_ptr<Registrar> registrar_ TF_GUARDED_BY(mutex_);
  std::uint64_t segment_bytes_ TF_GUARDED_BY(mutex_) = 0;

  std::array<std::atomic<std::uint64_t>, 3> pinned_bytes_{};  // By Owner.
  std::array<std::atomic<std::uint64_t>, 3> refusals_{};      // By Refusal.
  std::atomic<std::uint64_t> locked_bytes_{0};
  std::atomic<std::uint64_t> registered_bytes_{0};
};

}  // namespace tensorferry::memory
