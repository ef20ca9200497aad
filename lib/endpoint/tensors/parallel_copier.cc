#include "endpoint/tensors/parallel_copier.h"

#include <fmt/core.h>
#include <algorithm>
#include <memory>
#include <utility>

#include "base/interrupt.h"
#include "base/mutex.h"
#include "base/thread.h"
#include "base/yield.h"
#include "device/run_copier.h"

namespace tensorferry::internal {
namespace {

constexpr std::size_t kPieceBytes = 128 << 10;
constexpr int kPiecesBetweenChecks = 16;
constexpr int kPiecesBetweenYields = 3;
// A copy this large would push its own start out of the caches before the receiver reads it.
constexpr std::size_t kPastCachesBytes = 24 << 20;

}  // namespace

// Outlives the call: a helper that comes late finds no piece left.
class ParallelCopier::Job {
 public:
  Job(std::span<const Part> parts, bool gathers, OnProgress on_progress)
      : gathers_(gathers), on_progress_(std::move(on_progress)) {
    for (Part part : parts) {
      const device::PackedRange range = part.range;
      bytes_ += range.size();
      for (std::uint64_t at = range.begin; at < range.end; at += kPieceBytes) {
        part.range = {at, std::min(range.end, at + kPieceBytes)};
        pieces_.push_back(part);
      }
    }
    if (on_progress_) is_copied_.resize(pieces_.size());
  }

  std::size_t bytes() const { return bytes_; }
  bool has_pieces_left() const { return next_ < pieces_.size(); }
  bool interrupted() const { return interrupted_; }

  // An interrupt of this thread has every thread skip the pieces that are left.
  void Work() {
    int copied = 0;
    {
      device::RunCopier past_caches;
      for (std::size_t next = next_++; next < pieces_.size(); next = next_++, ++copied) {
        if (copied % kPiecesBetweenChecks == 1 && base::Interrupt::Raised()) interrupted_ = true;
        if (interrupted_) continue;
        if (bytes_ < kPastCachesBytes) {
          Copy(pieces_[next], nullptr);
        } else if (on_progress_) {
          device::RunCopier for_this_piece;
          Copy(pieces_[next], &for_this_piece);
        } else {
          Copy(pieces_[next], &past_caches);
        }
        if (on_progress_) Report(next);
        if (copied % kPiecesBetweenYields == kPiecesBetweenYields - 1) base::YieldToSmallMessages();
      }
    }
    done_ += copied;
    done_.notify_one();
  }

  void Wait() const {
    for (int done = done_; done < std::ssize(pieces_); done = done_) done_.wait(done);
  }

 private:
  void Copy(const Part& piece, device::RunCopier* past_caches) const {
    if (gathers_) {
      piece.geometry->Gather(piece.tensor, const_cast<std::byte*>(piece.packed), piece.range,
                             past_caches);
    } else {
      piece.geometry->Scatter(piece.packed, const_cast<void*>(piece.tensor), piece.range,
                              past_caches);
    }
  }

  void Report(std::size_t piece) {
    const base::MutexLock lock(mutex_);
    is_copied_[piece] = true;
    if (piece != first_missing_) return;
    while (first_missing_ < pieces_.size() && is_copied_[first_missing_]) ++first_missing_;
    if (first_missing_ == pieces_.size()) return;
    on_progress_(pieces_[first_missing_].packed + pieces_[first_missing_].range.begin);
  }

  const bool gathers_;
  const OnProgress on_progress_;
  base::Mutex mutex_;
  std::vector<bool> is_copied_ TF_GUARDED_BY(mutex_);
  std::size_t first_missing_ TF_GUARDED_BY(mutex_) = 0;
  std::vector<Part> pieces_;
  std::size_t bytes_ = 0;
  std::atomic<std::size_t> next_{0};
  std::atomic<int> done_{0};
  std::atomic<bool> interrupted_{false};
};

ParallelCopier::ParallelCopier(io::TaskQueues& task_queues, int threads)
    : task_queues_(task_queues),
      busy_(std::make_shared<std::vector<std::atomic<bool>>>(threads - 1)) {}

void ParallelCopier::Gather(std::span<const Part> parts, const OnProgress& on_progress) {
  Run(std::make_shared<Job>(parts, true, on_progress));
}

void ParallelCopier::Scatter(std::span<const Part> parts) {
  Run(std::make_shared<Job>(parts, false, nullptr));
}

void ParallelCopier::Run(const std::shared_ptr<Job>& job) {
  const std::size_t helpers =
      std::min({busy_->size(), base::UsableCores() - 1, job->bytes() / kLeastBytes});
  const auto caller = base::ThreadPlace::Here();
  for (std::size_t i = 0; i < helpers; ++i) {
    if ((*busy_)[i].exchange(true)) continue;
    try {
      task_queues_.Post(fmt::format("copier {}", i), [job, busy = busy_, i, caller] {
        // In a virtual machine, Linux tends to wake a thread on its waker's core, where it cannot
        // help.
        if (job->has_pieces_left()) caller.KeepAway();
        job->Work();
        (*busy)[i] = false;
      });
    } catch (const std::bad_alloc&) {
      (*busy_)[i] = false;  // It must not unwind past helpers that are at work.
    }
  }
  job->Work();
  job->Wait();
  if (job->interrupted()) base::Interrupt::Check();
}

}  // namespace tensorferry::internal
