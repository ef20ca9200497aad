#include "channel/fetch_queue.h"

#include <algorithm>

namespace tensorferry::channel {
namespace {

// What one stream asks for ahead, so that the sender never waits a round trip. The requests always
// fit in the socket's buffer, so the two ends cannot both block in a write.
constexpr std::uint64_t kMaxBytesAsked = 4 * Piece::kMaxBytes;
constexpr std::size_t kMaxPiecesAsked = 64;
constexpr std::uint64_t kBytesBetweenArrivals = 4 * kMiB;

}  // namespace

void FetchQueue::Add(const ReceivedOffer& offer, std::uint64_t number, Payload target) {
  {
    const base::MutexLock lock(mutex_);
    Fetch fetch{.target = Region::Join(target)};
    fetch.missing = {{number, 0, fetch.target.size}};
    if (offer.answers_get) fetch.reported = 0;
    Reindex(fetches_.emplace(offer.id, std::move(fetch)).first);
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
  Reindex(fetch);
  FinishIfDone(fetch);
}

void FetchQueue::FinishIfDone(Fetches::iterator fetch) {
  if (!fetch->second.asked.empty() || !fetch->second.missing.empty()) return;
  finished_.emplace_back(fetch->first, std::move(fetch->second.failure));
  fetches_.erase(fetch);
  if (finished_.size() == 1) on_news_();
}

void FetchQueue::NoteArrival(Fetches::iterator fetch) {
  Fetch& state = fetch->second;
  if (!state.reported || state.given_up) return;
  std::uint64_t arrived = state.asked.empty() ? state.target.size : *state.asked.begin();
  for (const Piece& piece : state.missing) arrived = std::min(arrived, piece.offset);
  if (arrived < *state.reported + kBytesBetweenArrivals) return;
  state.reported = arrivals_[fetch->first] = arrived;
  on_news_();
}

std::map<OfferId, std::uint64_t> FetchQueue::TakeArrivals() {
  const base::MutexLock lock(mutex_);
  return std::exchange(arrivals_, {});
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

void FetchQueue::Reindex(Fetches::iterator fetch) {
  const auto& [id, state] = *fetch;
  if (state.missing.empty()) {
    by_age_.erase(id);
    by_size_.erase({state.target.size, id});
  } else {
    by_age_.insert(id);
    by_size_.insert({state.target.size, id});
  }
}

// The oldest payload and the smallest share the link evenly. So a small one passes a large one, and
// none starves.
FetchQueue::Asked FetchQueue::TakePiece() {
  const OfferId& oldest = *by_age_.begin();
  const OfferId& smallest = by_size_.begin()->second;
  const bool takes_oldest = lead_of_oldest_ < 0;
  const auto fetch = fetches_.find(takes_oldest ? oldest : smallest);
  std::deque<Piece>& missing = fetch->second.missing;
  Piece& rest = missing.front();
  const Region place = fetch->second.target.RunFrom(rest.offset, std::min(rest.size, piece_bytes_));
  const Piece piece{rest.offer, rest.offset, place.size};
  const auto size = static_cast<std::int64_t>(piece.size);
  lead_of_oldest_ = oldest == smallest ? 0 : lead_of_oldest_ + (takes_oldest ? size : -size);
  fetch->second.asked.insert(piece.offset);
  rest.offset += piece.size;
  rest.size -= piece.size;
  if (rest.size == 0) missing.pop_front();
  Reindex(fetch);
  return {fetch, piece, {place.data, place.size}};
}

bool FetchQueue::AwaitPiece() {
  base::MutexLock lock(mutex_);
  while (!paused_ && by_age_.empty()) has_work_.wait(lock);
  return !paused_;
}

bool FetchQueue::TakePieces(std::deque<Asked>& asked, std::vector<Piece>& fresh, base::Time until) {
  std::uint64_t bytes = 0;
  for (const Asked& one : asked) bytes += one.piece.size;
  const std::uint64_t most_bytes = std::max(kMaxBytesAsked, 2 * piece_bytes_);
  const auto has_room = [&] { return bytes < most_bytes && asked.size() < kMaxPiecesAsked; };
  base::MutexLock lock(mutex_);
  while (!paused_) {
    while (!by_age_.empty() && has_room()) {
      fresh.push_back(asked.emplace_back(TakePiece()).piece);
      bytes += fresh.back().size;
    }
    if (!asked.empty()) return true;
    if (has_work_.wait_until(lock, until) == std::cv_status::timeout) break;
  }
  return false;
}

void FetchQueue::Return(const Asked& asked, bool is_gone) {
  const base::MutexLock lock(mutex_);
  Fetch& fetch = asked.fetch->second;
  fetch.asked.erase(asked.piece.offset);
  has_progress_ = has_progress_ || asked.done != 0;
  if (is_gone) return GiveUp(asked.fetch, Expired("its sender no longer holds it"));
  const Piece& piece = asked.piece;
  if (asked.done < piece.size && !fetch.given_up) {
    fetch.missing.push_front({piece.offer, piece.offset + asked.done, piece.size - asked.done});
    has_work_.notify_all();
  }
  Reindex(asked.fetch);
  NoteArrival(asked.fetch);
  FinishIfDone(asked.fetch);
}

}  // namespace tensorferry::channel
