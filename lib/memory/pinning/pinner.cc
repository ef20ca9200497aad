#include "memory/pinning/pinner.h"

#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <iterator>
#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "memory/staging.h"

namespace tensorferry::memory {
namespace {

constexpr std::array kOwnerNames = {"own", "peer", "user"};
constexpr std::array kRefusalNames = {"budget", "mlock", "cuda"};

// Some kernels refuse a registration of 2 GB.
constexpr std::ptrdiff_t kLongestRun = kGiB;

std::byte* End(Pages pages) { return pages.data() + pages.size(); }

Fault FaultFor(const PinRequest& request) {
  if (request.owner == Owner::kPeer) return Fault::kResident;
  return request.read_only ? Fault::kRead : Fault::kWrite;
}

// A duplicate is locked if the page it is made from is, and would count against RLIMIT_MEMLOCK a
// second time.
Mapping UnlockedAlias(Pages pages, bool locked) {
  const Pages source = pages.first(PageSize());
  if (locked) Unlock(source);
  Mapping alias = Mapping::AliasOf(pages.data(), pages.size());
  const int error = errno;
  if (locked) Lock(source);
  errno = error;
  return alias;
}

}  // namespace

PinnedRange::PinnedRange(const PinRequest& request)
    : pages_(Widen(request.range)), owner_(request.owner) {
  if (pages_.empty()) return;
  Pinner& pinner = Pinner::Get();
  const std::vector<Pages> newly_locked = pinner.Acquire(*this, request);
  const bool faulted = Prefault(pages_, FaultFor(request), request.abandon);
  if (admitted_) pinner.Complete(*this, newly_locked, faulted);
}

PinnedRange::~PinnedRange() {
  if (admitted_ && !fork_stamp_.inherited()) Pinner::Get().Release(*this);
}

void Pinner::StartRegistering(std::unique_ptr<Registrar> registrar) {
  const base::MutexLock lock(mutex_);
  if (registrar_) return;
  registrar_ = std::move(registrar);
  for (auto& entry : runs_) Register(entry.second);
}

HostSpan Pinner::SpanAt(const std::byte* address) const {
  const base::MutexLock lock(mutex_);
  const auto after = runs_.upper_bound(address);
  HostSpan span{address, after == runs_.end() ? kUnlimited
                                              : static_cast<std::uint64_t>(after->first - address)};
  if (after == runs_.begin()) return span;
  const Run& run = std::prev(after)->second;
  const auto offset = static_cast<std::size_t>(address - run.pages.data());
  if (offset >= run.registered.size()) return span;
  std::shared_ptr<void> use = UseCount::Begin(run.uses);
  return {address, run.registered.size() - offset, use ? run.registered.data() + offset : nullptr,
          run.read_only, use};
}

Pinner::State Pinner::StateOf(Pages pages) {
  const base::MutexLock lock(mutex_);
  return StateOf(Within(pages));
}

Pinner::State Pinner::StateOf(const std::vector<Run*>& runs) {
  return {std::ranges::all_of(runs, [](Run* run) { return run->locked; }),
          std::ranges::none_of(runs, [](Run* run) { return run->registered.empty(); })};
}

void Pinner::Report(Stats& stats) const {
  for (std::size_t i = 0; i < kOwnerNames.size(); ++i) {
    stats.pinned_bytes_by_owner[kOwnerNames[i]] = pinned_bytes_[i];
  }
  for (std::size_t i = 0; i < kRefusalNames.size(); ++i) {
    stats.pin_failures_by_reason[kRefusalNames[i]] = refusals_[i];
  }
  stats.mlocked_bytes = locked_bytes_;
  stats.cuda_registered_bytes = registered_bytes_;
}

// Takes the budget, the references and the locks. Returns what it locked.
std::vector<Pages> Pinner::Acquire(PinnedRange& pin, const PinRequest& request) {
  const base::MutexLock lock(mutex_);
  Drain(pin.pages_, [&](const Run& run) {
    return run.pages.data() < pin.pages_.data() || End(run.pages) > End(pin.pages_) ||
           (run.read_only && !request.read_only);
  });
  if (pin.owner_ != Owner::kUser) {
    if (request.budget == 0) return {};  // Switched off, not refused.
    if (pin.pages_.size() > Minus(request.budget, segment_bytes_)) {
      pin.refusal_ = Refuse(
          Refusal::kBudget,
          fmt::format("a segment of {} does not fit pin.max ({}), of which others take {}. Raise "
                      "pin.max to pin it",
                      base::FormatBytes(pin.pages_.size()), base::FormatBytes(request.budget),
                      base::FormatBytes(segment_bytes_)));
      return {};
    }
    segment_bytes_ += pin.pages_.size();
  }
  Cover(pin, request.read_only);
  pin.admitted_ = true;

  std::vector<Pages> taken;
  for (Run* run : Within(pin.pages_)) {
    if (run->locked) continue;
    if (const int error = Lock(run->pages); error != 0) {
      pin.refusal_ = Refuse(Refusal::kLock, ExplainLockError(run->pages, error));
      for (const Pages pages : taken) Unlock(runs_.at(pages.data()));
      return {};
    }
    SetState(*run, true, run->registered);
    taken.push_back(run->pages);
  }
  return taken;
}

void Pinner::Complete(PinnedRange& pin, const std::vector<Pages>& newly_locked, bool faulted) {
  const base::MutexLock lock(mutex_);
  const std::vector<Run*> runs = Within(pin.pages_);
  std::vector<Run*> taken;
  for (Run* run : runs) {
    if (!registrar_ || !faulted || !run->registered.empty()) continue;
    if (auto refusal = Register(*run)) {
      pin.refusal_ = std::move(*refusal);
      pin.registration_refused_ = true;
      for (Run* registered : taken) Unregister(*registered);
      // Another PinnedRange may have cut these into several runs meanwhile.
      for (const Pages pages : newly_locked) {
        for (Run* locked : Within(pages)) Unlock(*locked);
      }
      break;
    }
    taken.push_back(run);
  }
  const State state = StateOf(runs);
  pin.locked_ = state.locked;
  pin.registered_ = state.registered;
}

// Returns when no copy uses the `affected` runs that touch `pages`. That depends on the caller's
// stream and has no bound, so it waits without the lock. Meanwhile new copies there use bounce
// buffers.
void Pinner::Drain(Pages pages, const std::function<bool(const Run&)>& affected) {
  std::vector<std::shared_ptr<UseCount>> blocked;
  while (true) {
    bool busy = false;
    auto at = runs_.upper_bound(pages.data());
    if (at != runs_.begin() && End(std::prev(at)->second.pages) > pages.data()) --at;
    for (; at != runs_.end() && at->first < End(pages); ++at) {
      if (affected(at->second) && blocked.emplace_back(at->second.uses)->Block()) busy = true;
    }
    if (!busy) break;
    const base::MutexUnlock unlocked(mutex_);
    for (const auto& uses : blocked) uses->AwaitNone();
  }
  for (const auto& uses : blocked) uses->Unblock();
}

void Pinner::Release(const PinnedRange& pin) {
  const base::MutexLock lock(mutex_);
  Drain(pin.pages_, [](const Run& run) { return run.references == 1; });
  if (pin.owner_ != Owner::kUser) segment_bytes_ -= pin.pages_.size();
  for (Run* run : Within(pin.pages_)) {
    if (--run->references > 0) continue;
    Unregister(*run);
    Unlock(*run);
    runs_.erase(run->pages.data());
  }
}

// Makes runs tile the pin's pages exactly, and adds a reference to each.
void Pinner::Cover(const PinnedRange& pin, bool read_only) {
  std::byte* const end = End(pin.pages_);
  CutAt(pin.pages_.data());
  CutAt(end);
  for (std::byte* at = pin.pages_.data(); at < end;) {
    auto next = runs_.lower_bound(at);
    if (next == runs_.end() || next->first != at) {
      const std::byte* gap_end = next != runs_.end() && next->first < end ? next->first : end;
      const Pages gap(at, at + std::min(gap_end - at, kLongestRun));
      next =
          runs_.emplace(at, Run{.pages = gap, .owner = pin.owner_, .read_only = read_only}).first;
    }
    Run& run = next->second;
    ++run.references;
    if (run.read_only && !read_only) {
      Unregister(run);  // Complete registers it again, writable.
      run.read_only = false;
    }
    at = End(run.pages);
  }
}

// A registration can only be undone whole, so each part gets its own. Otherwise a registration
// could outlive the PinnedRange that covers part of it, and so outlive that memory.
void Pinner::CutAt(const std::byte* address) {
  const auto after = runs_.lower_bound(address);
  if (after == runs_.begin()) return;
  Run& head = std::prev(after)->second;
  if (End(head.pages) <= address) return;
  const bool was_registered = !head.registered.empty();
  Unregister(head);
  const auto length = static_cast<std::size_t>(address - head.pages.data());
  Run& tail = runs_[address] = Run{.pages = head.pages.subspan(length),
                                   .owner = head.owner,
                                   .read_only = head.read_only,
                                   .references = head.references,
                                   .locked = head.locked};
  head.pages = head.pages.first(length);
  if (!was_registered) return;
  Register(head);
  Register(tail);
}

std::vector<Pinner::Run*> Pinner::Within(Pages pages) {
  std::vector<Run*> runs;
  for (auto at = runs_.find(pages.data()); at != runs_.end() && at->first < End(pages); ++at) {
    runs.push_back(&at->second);
  }
  return runs;
}

std::optional<std::string> Pinner::Register(Run& run) {
  const auto refuse = [&](const std::string& why) {
    return Refuse(Refusal::kRegistration,
                  fmt::format("registering {} with CUDA failed with {}, with {} already registered",
                              base::FormatBytes(run.pages.size()), why,
                              base::FormatBytes(registered_bytes_)));
  };
  Pages target = run.pages;
  Mapping alias;
  if (run.owner != Owner::kUser) {
    alias = UnlockedAlias(run.pages, run.locked);
    if (!alias) return refuse(base::FormatErrno(errno));
    target = Pages(alias.data(), run.pages.size());
  }
  if (const auto why = registrar_->Register(target, run.read_only)) return refuse(*why);
  run.alias = std::move(alias);
  SetState(run, run.locked, target);
  return std::nullopt;
}

void Pinner::Unregister(Run& run) {
  if (run.registered.empty()) return;
  run.uses->AwaitNone();
  registrar_->Unregister(run.registered);
  run.alias = Mapping();
  SetState(run, run.locked, {});
}

void Pinner::Unlock(Run& run) {
  if (!run.locked) return;
  memory::Unlock(run.pages);
  SetState(run, false, run.registered);
}

void Pinner::SetState(Run& run, bool locked, Pages registered) {
  const auto adjust = [&](std::atomic<std::uint64_t>& total, bool was, bool is) {
    if (is && !was) total += run.pages.size();
    if (was && !is) total -= run.pages.size();
  };
  adjust(locked_bytes_, run.locked, locked);
  adjust(registered_bytes_, !run.registered.empty(), !registered.empty());
  adjust(pinned_bytes_[static_cast<std::size_t>(run.owner)], run.locked || !run.registered.empty(),
         locked || !registered.empty());
  run.locked = locked;
  run.registered = registered;
}

std::string Pinner::Refuse(Refusal refusal, std::string why) {
  if (refusals_[static_cast<std::size_t>(refusal)]++ == 0) {
    base::Log(LogLevel::kWarning,
              "{}. Transfers work without it; pin_failures_total counts further refusals", why);
  }
  return why;
}

}  // namespace tensorferry::memory
