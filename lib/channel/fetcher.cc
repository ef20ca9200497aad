#include "channel/fetcher.h"

#include <algorithm>
#include <functional>

#include "base/hot_path.h"

namespace tensorferry::channel {
namespace {

// So that the padding and small tensors between lent targets do not wait for a full arena.
constexpr std::uint64_t kMostRoomOnHeap = 256 * kKiB;

std::string_view DescriptorIn(const std::shared_ptr<const protocol::BackupOffer>& backup,
                              const Channel& channel) {
  return backup && backup->channel == channel.traits().name ? backup->descriptor
                                                            : std::string_view();
}

}  // namespace

std::optional<Route::Choice> Fetcher::FallbackFor(
    const Channel& failed, const ReceivedOffer& offer,
    const std::shared_ptr<const protocol::BackupOffer>& backup) const {
  const auto route = routes_.find(offer.id.peer);
  if (route == routes_.end()) return std::nullopt;
  const std::vector<Channel*>& ranked = route->second.channels;
  const auto place = std::ranges::find(ranked, &failed);
  for (auto next = place == ranked.end() ? ranked.begin() : place + 1; next != ranked.end();
       ++next) {
    Channel& channel = **next;
    const std::string_view name = channel.traits().name;
    if (!channel.traits().fetches_any_offer && (!backup || backup->channel != name)) continue;
    try {
      const OpenedOffer opened =
          channel.Open({offer.id, name, DescriptorIn(backup, channel), offer.size});
      if (!opened.here && opened.fallback_reason.empty() && self_.paths.Has(opened.path))
        return Route::Choice{&channel, opened.path};
    } catch (const Error& error) {
      environment_.OnMalformed(offer.id.peer, error.what());
    }
  }
  return std::nullopt;
}

void Fetcher::Start(const ReceivedOffer& offer, Route::Choice choice, OpenedOffer opened,
                    protocol::TargetPlan plan) {
  const base::Time now = environment_.now();
  const bool is_own = choice.channel->traits().name == offer.channel;
  if (!choice.channel->traits().fills_any_memory) plan = {};
  const std::uint64_t room = plan.RoomFor(offer.size);
  Fetch& fetch = fetches_[offer.id] = {
      choice,
      std::string(is_own ? offer.descriptor : DescriptorIn(opened.backup, *choice.channel)),
      offer.size,
      std::string(offer.request_id),
      offer.answers_get,
      std::move(opened.payload.keep),
      std::move(opened.backup),
      now,
      std::move(plan)};
  if (fetch.plan.uses_lent_targets() && room <= kMostRoomOnHeap)
    return StartWithRoom(offer.id, fetch, Region::OnHeap(room));
  room_queues_.try_emplace(offer.id.peer, environment_.GivesRoomInOrder())
      .first->second.Add(offer.id, std::string(offer.request_id), room, now);
}

bool Fetcher::LacksRoom(const OfferId& id) const {
  const auto found = fetches_.find(id);
  return found != fetches_.end() && found->second.state == State::kFindingRoom;
}

bool Fetcher::holds_lent_targets() const {
  return std::ranges::any_of(
      fetches_, [](const auto& entry) { return entry.second.plan.uses_lent_targets(); });
}

const Region* Fetcher::TargetOf(const OfferId& id) const {
  const auto found = fetches_.find(id);
  const bool is_fetching = found != fetches_.end() && found->second.state == State::kFetching;
  return is_fetching ? &found->second.target : nullptr;
}

void Fetcher::GiveTurns() {
  for (auto& [peer, queue] : room_queues_) {
    while (const std::optional<RoomQueue::Turn> turn = queue.Next(environment_.now())) {
      const Fetch& fetch = fetches_.at(turn->id);
      environment_.FindRoom({.from = peer,
                             .size = fetch.plan.RoomFor(fetch.size),
                             .request_id = fetch.request_id,
                             .since = fetch.since,
                             .on_heap = turn->on_heap,
                             .is_wanted = [this, id = turn->id] { return fetches_.contains(id); },
                             .done = std::bind_front(&Fetcher::OnRoom, this, *turn)});
    }
    next_due_ = std::min(next_due_, queue.next_due(environment_.now()));
  }
}

void Fetcher::LeaveRoomQueue(const OfferId& id) {
  const auto queue = room_queues_.find(id.peer);
  if (queue == room_queues_.end()) return;
  queue->second.Remove(id, environment_.now());
  if (queue->second.empty()) room_queues_.erase(queue);
}

void Fetcher::OnRoom(const RoomQueue::Turn& turn, Region room, std::optional<Error> failure) {
  const OfferId& id = turn.id;
  const auto found = fetches_.find(id);
  if (found == fetches_.end()) return;
  if (failure && turn.on_heap) return room_queues_.at(id.peer).Retry(id, environment_.now());
  LeaveRoomQueue(id);
  if (failure) {
    // A Timeout would tell the sender that nothing was sent, and Recv's caller to try again.
    finished_.emplace_back(id, Exhausted(failure->what()));
    return;
  }
  StartWithRoom(id, found->second, std::move(room));
}

void Fetcher::StartWithRoom(const OfferId& id, Fetch& fetch, Region room) {
  fetch.target = fetch.plan.Lay(std::move(room), fetch.size);
  fetch.state = State::kFetching;
  StartChannel(id, fetch);
}

void Fetcher::StartChannel(const OfferId& id, Fetch& fetch) {
  fetch.in_channel = true;
  try {
    fetch.choice.channel->Fetch(fetch.Offer(id), fetch.target.runs());
  } catch (const std::exception& error) {
    Finish(id, Exhausted(error.what()));
  }
}

void Fetcher::Abort(const OfferId& id) {
  const auto found = fetches_.find(id);
  if (found == fetches_.end()) return;
  LeaveRoomQueue(id);
  Fetch& fetch = found->second;
  if (!fetch.in_channel) return static_cast<void>(fetches_.erase(found));
  // The target is reused only after the channel says that its last write has ended.
  if (std::exchange(fetch.state, State::kAborting) != State::kAborting)
    fetch.choice.channel->Abort(id);
}

void Fetcher::Finish(const OfferId& id, std::optional<Error> failure) {
  const auto found = fetches_.find(id);
  if (found != fetches_.end() && std::exchange(found->second.in_channel, false))
    finished_.emplace_back(id, std::move(failure));
}

bool Fetcher::FallBack(const OfferId& id, Fetch& fetch) {
  const Channel& failed = *fetch.choice.channel;
  const auto next = FallbackFor(failed, fetch.Offer(id), fetch.backup);
  if (!next || (fetch.plan.uses_lent_targets() && !next->channel->traits().fills_any_memory))
    return false;
  environment_.CountFallback(std::string(failed.traits().name) + "_failed", 1);
  fetch.choice = *next;
  fetch.descriptor = DescriptorIn(fetch.backup, *next->channel);
  StartChannel(id, fetch);
  return true;
}

bool Fetcher::Advance(const protocol::SessionTable& sessions) {
  next_due_ = base::kNever;
  return has_work() && AdvanceFetches(sessions);
}

TF_RARE_PATH bool Fetcher::AdvanceFetches(const protocol::SessionTable& sessions) {
  GiveTurns();
  if (finished_.empty()) return false;
  for (auto& [id, failure] : std::exchange(finished_, {})) {
    const auto found = fetches_.find(id);
    if (found == fetches_.end()) continue;
    Fetch& fetch = found->second;
    if (failure && failure->code() == ErrorCode::kExpired) {
      failure = PeerLost(failure->what());
    } else if (failure && fetch.state == State::kFetching && FallBack(id, fetch)) {
      continue;
    }
    const bool is_wanted = fetch.state != State::kAborting;
    if (is_wanted && !failure) fetch.choice.channel->received_bytes += fetch.size;
    protocol::FetchResult result{std::move(fetch.target), fetch.choice.path,
                                 fetch.choice.channel->traits().needs_confirmation,
                                 std::move(failure)};
    fetches_.erase(found);
    protocol::Session* session = sessions.Find(id.peer, id.epoch);
    if (is_wanted && session != nullptr) session->OnFetched(id.seq, std::move(result));
  }
  return true;
}

void Fetcher::Clear() {
  fetches_.clear();
  room_queues_.clear();
  finished_.clear();
}

}  // namespace tensorferry::channel
