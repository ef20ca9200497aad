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

// Some kernels refuse a registration of 2 GB. One that is refused is tried again in such pieces.
constexpr std::size_t kPieceBytes = kGiB;

std::byte* End(Bytes bytes) { return bytes.data() + bytes.size(); }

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
    : bytes_(const_cast<std::byte*>(request.range.data()), request.range.size()),
      owner_(request.owner),
      read_only_(request.read_only) {
  if (bytes_.empty()) return;
  Pinner& pinner = Pinner::Get();
  pinner.Admit(*this, request.budget);
  const bool faulted = Prefault(Widen(bytes_), FaultFor(request), request.abandon);
  if (!admitted_ || !faulted) return;
  pinner.Join(*this);
  if (request.on_pinned) other_registration_ = request.on_pinned(bytes_);
}

PinnedRange::~PinnedRange() {
  if (admitted_ && !fork_stamp_.inherited()) Pinner::Get().Release(*this);
}

bool PinnedRange::registered() const { return in_a_run_ && Pinner::Get().IsRegistered(*this); }

void Pinner::StartRegistering(std::unique_ptr<Registrar> registrar) {
  const base::MutexLock lock(mutex_);
  if (registrar_) return;
  registrar_ = std::move(registrar);
  for (auto& [begin, run] : runs_) Register(run);
}

bool Pinner::FitsBudget(const PinRequest& request) const {
  const base::MutexLock lock(mutex_);
  return Widen(request.range).size() <= Minus(request.budget, segment_bytes_);
}

bool Pinner::IsRegistered(const PinnedRange& pin) {
  const base::MutexLock lock(mutex_);
  return !Overlapping(pin.bytes_).front()->registrations.empty();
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

// Takes the budget and the locks.
void Pinner::Admit(PinnedRange& pin, std::uint64_t budget) {
  const base::MutexLock lock(mutex_);
  const Pages pages = Widen(pin.bytes_);
  if (pin.owner_ != Owner::kUser) {
    if (budget == 0) return;  // Switched off, not refused.
    if (pages.size() > Minus(budget, segment_bytes_)) {
      pin.over_budget_ = true;
      pin.refusal_ = Refuse(
          Refusal::kBudget,
          fmt::format("a segment of {} does not fit pin.max ({}), of which others take {}. Raise "
                      "pin.max to pin it",
                      base::FormatBytes(pages.size()), base::FormatBytes(budget),
                      base::FormatBytes(segment_bytes_)));
      return;
    }
    segment_bytes_ += pages.size();
  }
  pin.admitted_ = true;
  const int error = locks_.Add(pages);
  pin.locked_ = error == 0;
  locked_bytes_ = locks_.bytes();
  if (error != 0) pin.refusal_ = Refuse(Refusal::kLock, ExplainLockError(pages, error));
}

void Pinner::Join(PinnedRange& pin) {
  const base::MutexLock lock(mutex_);
  pin.in_a_run_ = true;
  auto refusal = Regroup(pin.bytes_, [&](Pins& pins) { pins.push_back(&pin); });
  if (!refusal) return;
  pin.refusal_ = std::move(*refusal);
  pin.registration_refused_ = true;
  Leave(pin);
}

void Pinner::Release(PinnedRange& pin) {
  const base::MutexLock lock(mutex_);
  Leave(pin);
  if (pin.owner_ != Owner::kUser) segment_bytes_ -= Widen(pin.bytes_).size();
}

void Pinner::Leave(PinnedRange& pin) {
  if (std::exchange(pin.in_a_run_, false))
    Regroup(pin.bytes_, [&](Pins& pins) { std::erase(pins, &pin); });
  if (std::exchange(pin.locked_, false)) locks_.Remove(Widen(pin.bytes_));
  locked_bytes_ = locks_.bytes();
}

std::vector<Pinner::Run> Pinner::RunsOf(Pins pins) {
  std::ranges::sort(pins, {}, [](const PinnedRange* pin) { return pin->bytes_.data(); });
  std::vector<Run> runs;
  for (const PinnedRange* pin : pins) {
    if (runs.empty() || End(runs.back().bytes) <= pin->bytes_.data())
      runs.push_back({.bytes = pin->bytes_});
    Run& run = runs.back();
    run.pins.push_back(pin);
    run.bytes = {run.bytes.data(), std::max(End(run.bytes), End(pin->bytes_))};
    run.owner = std::min(run.owner, pin->owner_);
    run.read_only = run.read_only && pin->read_only_;
  }
  return runs;
}

std::vector<Pinner::Run*> Pinner::Overlapping(Bytes bytes) {
  std::vector<Run*> runs;
  auto at = runs_.upper_bound(bytes.data());
  if (at != runs_.begin() && End(std::prev(at)->second.bytes) > bytes.data()) --at;
  for (; at != runs_.end() && at->first < End(bytes); ++at) runs.push_back(&at->second);
  return runs;
}

// Changes the pins of the runs that touch `bytes`. A registration can only be undone whole, so a
// run that grows or shrinks is registered anew, once no copy uses it. That depends on the caller's
// stream and has no bound, so it waits without the lock. Meanwhile new copies there are bounced.
std::optional<std::string> Pinner::Regroup(Bytes bytes, const std::function<void(Pins&)>& change) {
  std::vector<std::shared_ptr<void>> blocks;
  while (true) {
    const std::vector<Run*> old = Overlapping(bytes);
    Pins pins;
    for (const Run* run : old) pins.insert(pins.end(), run->pins.begin(), run->pins.end());
    change(pins);
    std::vector<Run> runs = RunsOf(pins);
    if (old.size() == 1 && runs.size() == 1 && runs[0].bytes.size() == old[0]->bytes.size() &&
        runs[0].read_only == old[0]->read_only && runs[0].owner == old[0]->owner) {
      old[0]->pins = std::move(pins);
      Count(*old[0]);
      return old[0]->registrations.empty() ? Register(*old[0]) : std::nullopt;
    }
    std::vector<std::shared_ptr<UseCount>> busy;
    for (const Run* run : old) {
      blocks.emplace_back(run->uses.get(), [uses = run->uses](void*) { uses->Unblock(); });
      if (run->uses->Block()) busy.push_back(run->uses);
    }
    if (!busy.empty()) {
      const base::MutexUnlock unlocked(mutex_);
      for (const auto& uses : busy) uses->AwaitNone();
      continue;
    }
    for (Run* run : old) Erase(*run);
    std::optional<std::string> refusal;
    for (Run& made : runs) {
      Run& run = runs_[made.bytes.data()] = std::move(made);
      spans_.Set(run.bytes.data(), {run.bytes.size()});
      Count(run);
      if (auto why = Register(run)) refusal = std::move(why);
    }
    return refusal;
  }
}

std::optional<std::string> Pinner::Register(Run& run) {
  if (!registrar_) return std::nullopt;
  Bytes target = run.bytes;
  std::optional<std::string> why;
  if (run.owner != Owner::kUser) {
    run.alias = UnlockedAlias(run.bytes, std::ranges::any_of(run.pins, &PinnedRange::locked));
    if (!run.alias) why = base::FormatErrno(errno);
    target = {run.alias.data(), run.bytes.size()};
  }
  if (!why) {
    why = RegisterInPieces(run, target, target.size());
    if (why && target.size() > kPieceBytes) why = RegisterInPieces(run, target, kPieceBytes);
  }
  if (why) {
    run.alias = Mapping();
    return Refuse(
        Refusal::kRegistration,
        fmt::format("registering {} with CUDA failed with {}, with {} already registered",
                    base::FormatBytes(target.size()), *why, base::FormatBytes(registered_bytes_)));
  }
  for (const Bytes piece : run.registrations) {
    spans_.Set(run.bytes.data() + (piece.data() - target.data()),
               {piece.size(), piece.data(), run.read_only, run.uses});
  }
  registered_bytes_ += target.size();
  Count(run);
  return std::nullopt;
}

std::optional<std::string> Pinner::RegisterInPieces(Run& run, Bytes target,
                                                    std::size_t piece_bytes) {
  for (std::size_t at = 0; at < target.size(); at += piece_bytes) {
    const Bytes piece = target.subspan(at, std::min(piece_bytes, target.size() - at));
    if (auto why = registrar_->Register(piece, run.read_only)) {
      for (const Bytes done : std::exchange(run.registrations, {})) registrar_->Unregister(done);
      return why;
    }
    run.registrations.push_back(piece);
  }
  return std::nullopt;
}

void Pinner::Erase(Run& run) {
  for (const Bytes piece : std::exchange(run.registrations, {})) {
    registrar_->Unregister(piece);
    registered_bytes_ -= piece.size();
  }
  run.pins.clear();
  Count(run);
  spans_.Erase(run.bytes);
  runs_.erase(run.bytes.data());
}

void Pinner::Count(Run& run) {
  const bool is_pinned = !run.registrations.empty() ||
                         (!run.pins.empty() && std::ranges::all_of(run.pins, &PinnedRange::locked));
  if (std::exchange(run.counts_as_pinned, is_pinned) == is_pinned) return;
  pinned_bytes_[static_cast<std::size_t>(run.owner)] +=
      is_pinned ? run.bytes.size() : -run.bytes.size();
}

std::string Pinner::Refuse(Refusal refusal, std::string why) {
  if (refusals_[static_cast<std::size_t>(refusal)]++ == 0) {
    base::Log(LogLevel::kWarning,
              "{}. Transfers work without it; pin_failures_total counts further refusals", why);
  }
  return why;
}

}  // namespace tensorferry::memory
