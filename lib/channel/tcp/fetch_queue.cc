#include "channel/tcp/fetch_queue.h"

#include <algorithm>

namespace tensorferry::channel::tcp {
namespace {

// What one stream asks for ahead, so that the sender never waits a round trip. The requests always
// fit in the socket's buffer, so the two ends cannot both block in a write.
constexpr std::uint64_t kMaxBytesAsked = 4 * Piece::kMaxBytes;
constexpr std::size_t kMaxPiecesAsked = 64;

}  // namespace

void FetchQueue::Add(const OfferId& id, std::uint64_t number, std::span<std::byte> target) {
  {
    const base::MutexLock lock(mutex_);
    fetches_[id] = {.target = target, .missing = {{number, 0, target.size()}}};
  }
  has_work_.notify_all();
}

void FetchQueue::Abort(const OfferId& id) {
  const base::MutexLock lock(mutex_);
  if (const auto found = fetches_.find(id); found != fetches_.end()) GiveUp(found, std::nullopt);
}

void FetchQueue::FailAll(const Error& error) {
  const base::MutexLock lock(mutex_);
  for (auto next = fetches_.begin(); next != fetches_.end();) GiveUp(next++, error);
}

void FetchQueue::GiveUp(Fetches::iterator fetch, std::optional<Error> failure) {
  if (!std::exchange(fetch->second.given_up, true)) fetch->second.failure = std::move(failure);
  fetch->second.missing.clear();
  FinishIfDone(fetch);
}

void FetchQueue::FinishIfDone(Fetches::iterator fetch) {
  if (fetch->second.asked != 0 || !fetch->second.missing.empty()) return;
  finished_.emplace_back(fetch->first, std::move(fetch->second.failure));
  fetches_.erase(fetch);
  if (finished_.size() == 1) on_finished_();
}

FetchQueue::Finished FetchQueue::TakeFinished() {
  const base::MutexLock lock(mutex_);
  return std::exchange(finished_, {});
}

bool FetchQueue::empty() const {
  const base::MutexLock lock(mutex_);
  return fetches_.empty();
}

bool FetchQueue::HasGivenUp() const {
  const base::MutexLock lock(mutex_);
  return std::ranges::any_of(fetches_, [](const auto& entry) { return entry.second.given_up; });
}

bool FetchQueue::TakeProgress() {
  const base::MutexLock lock(mutex_);
  return std::exchange(has_progress_, false);
}

void FetchQueue::SetPaused(bool paused) {
  {
    const base::MutexLock lock(mutex_);
    paused_ = paused;
  }
  has_work_.notify_all();
}

// Adds pieces to both lists, oldest fetch first, and waits for one if `asked` is empty. False once
// the queue is paused.
bool FetchQueue::TakePieces(std::deque<Asked>& asked, std::vector<Piece>& fresh) {
  std::uint64_t bytes = 0;
  for (const Asked& one : asked) bytes += one.piece.size;
  const auto has_room = [&] { return bytes < kMaxBytesAsked && asked.size() < kMaxPiecesAsked; };
  base::MutexLock lock(mutex_);
  while (!paused_) {
    for (auto fetch = fetches_.begin(); fetch != fetches_.end() && has_room(); ++fetch) {
      for (std::deque<Piece>& missing = fetch->second.missing; !missing.empty() && has_room();) {
        Piece& rest = missing.front();
        const Piece piece{rest.offer, rest.offset, std::min(rest.size, Piece::kMaxBytes)};
        asked.push_back({fetch, piece, fetch->second.target.subspan(piece.offset, piece.size)});
        ++fetch->second.asked;
        bytes += piece.size;
        rest.offset += piece.size;
        rest.size -= piece.size;
        if (rest.size == 0) missing.pop_front();
        fresh.push_back(piece);
      }
    }
    if (!asked.empty()) return true;
    has_work_.wait(lock);
  }
  return false;
}

void FetchQueue::Return(const Asked& asked, bool is_gone) {
  const base::MutexLock lock(mutex_);
  Fetch& fetch = asked.fetch->second;
  --fetch.asked;
  has_progress_ = has_progress_ || asked.done != 0;
  if (is_gone) return GiveUp(asked.fetch, PeerLost("its sender no longer holds it"));
  const Piece& piece = asked.piece;
  if (asked.done < piece.size && !fetch.given_up)
    fetch.missing.push_front({piece.offer, piece.offset + asked.done, piece.size - asked.done});
  FinishIfDone(asked.fetch);
}

void FetchQueue::Pull(Stream& stream) {
  std::deque<Asked> asked;
  const auto return_all = [&] {
    for (; !asked.empty(); asked.pop_back()) Return(asked.back(), false);
  };
  try {
    for (std::vector<Piece> fresh; TakePieces(asked, fresh); fresh.clear()) {
      if (!fresh.empty()) stream.Write(std::as_bytes(std::span(fresh)));
      Asked& next = asked.front();
      Piece answer;
      stream.Read(std::as_writable_bytes(std::span(&answer, 1)));
      const bool is_gone = answer == Piece{next.piece.offer, next.piece.offset, 0};
      if (!is_gone && answer != next.piece) throw Corrupt("it sent what was not asked for");
      if (!is_gone) stream.Read(next.place, next.done);
      Return(next, is_gone);
      asked.pop_front();
    }
  } catch (...) {
    return_all();
    throw;
  }
  return_all();
}

}  // namespace tensorferry::channel::tcp
