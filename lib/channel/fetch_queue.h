#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/mutex.h"
#include "channel/channel.h"
#include "channel/piece.h"

namespace tensorferry::channel {

// For a channel whose receiver pulls the bytes: what is still to be fetched from one peer. A link's
// threads take pieces from it and read them into place. It outlives the link, so the next one goes
// on from the very byte. Thread-safe.
class FetchQueue {
  struct Fetch {
    Region target;
    std::deque<Piece> missing;              // Not asked for yet. These may be of any size.
    std::set<std::uint64_t> asked;          // The offsets of the pieces that threads have.
    std::optional<std::uint64_t> reported;  // Set if its arrivals are wanted.
    bool given_up = false;
    std::optional<Error> failure;
  };
  using Fetches = std::map<OfferId, Fetch>;

 public:
  struct Asked {
    Fetches::iterator fetch;
    Piece piece;
    std::span<std::byte> place;
    std::uint64_t done = 0;
  };
  using Finished = std::vector<std::pair<OfferId, std::optional<Error>>>;

  // `on_news` is called from any thread, when TakeFinished or TakeArrivals has something.
  explicit FetchQueue(std::function<void()> on_news, std::uint64_t piece_bytes = Piece::kMaxBytes)
      : on_news_(std::move(on_news)), piece_bytes_(piece_bytes) {}

  void Add(const ReceivedOffer& offer, std::uint64_t number, Payload target);
  // Each asks for no more. A fetch finishes once no thread has a piece of it.
  void Abort(const OfferId& id);
  void FailAll(const Error& error);

  Finished TakeFinished();
  // As in Host::OnArrival.
  std::map<OfferId, std::uint64_t> TakeArrivals();
  bool empty() const;
  // Whether a fetch that was given up still waits for a thread.
  bool HasGivenUp() const;
  // Whether any byte has come since this was last asked.
  bool TakeProgress();

  void SetPaused(bool paused);

  // Waits for a piece to take. False once it is paused.
  bool AwaitPiece();
  // Adds pieces to both lists, and waits for one if `asked` is empty. False once it is paused, or
  // if none has come by `until`.
  bool TakePieces(std::deque<Asked>& asked, std::vector<Piece>& fresh,
                  base::Time until = base::kNever);
  // Only once nothing writes to the piece's place. What is not `done` is fetched again, unless the
  // sender has said that the offer `is_gone`.
  void Return(const Asked& asked, bool is_gone);

 private:
  Asked TakePiece() TF_REQUIRES(mutex_);
  // Call it whenever `missing` may have become empty, or has stopped being so.
  void Reindex(Fetches::iterator fetch) TF_REQUIRES(mutex_);
  void NoteArrival(Fetches::iterator fetch) TF_REQUIRES(mutex_);
  void GiveUp(Fetches::iterator fetch, std::optional<Error> failure) TF_REQUIRES(mutex_);
  void FinishIfDone(Fetches::iterator fetch) TF_REQUIRES(mutex_);

  const std::function<void()> on_news_;
  const std::uint64_t piece_bytes_;
  mutable base::Mutex mutex_;
  std::condition_variable has_work_;
  Fetches fetches_ TF_GUARDED_BY(mutex_);
  // The fetches that have pieces to ask for, and how far the oldest is ahead of the smallest.
  std::set<OfferId> by_age_ TF_GUARDED_BY(mutex_);
  std::set<std::pair<std::uint64_t, OfferId>> by_size_ TF_GUARDED_BY(mutex_);
  std::int64_t lead_of_oldest_ TF_GUARDED_BY(mutex_) = 0;
  Finished finished_ TF_GUARDED_BY(mutex_);
  std::map<OfferId, std::uint64_t> arrivals_ TF_GUARDED_BY(mutex_);
  bool paused_ TF_GUARDED_BY(mutex_) = false;
  bool has_progress_ TF_GUARDED_BY(mutex_) = false;
};

}  // namespace tensorferry::channel
