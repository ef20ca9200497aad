#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "channel/environment.h"
#include "channel/room_queue.h"
#include "channel/route.h"
#include "protocol/session/session_table.h"

namespace tensorferry::channel {

// The payloads that are on their way into this endpoint's memory. It finds each its target, falls
// to the next channel after a failure, and holds the target until the channel has stopped writing.
class Fetcher {
 public:
  using Routes = std::map<PeerId, Route>;

  Fetcher(const Profile& self, const Routes& routes, Environment& environment)
      : self_(self), routes_(routes), environment_(environment) {}

  // The first channel after `failed` that can stand in for it.
  std::optional<Route::Choice> FallbackFor(
      const Channel& failed, const ReceivedOffer& offer,
      const std::shared_ptr<const protocol::BackupOffer>& backup) const;

  void Start(const ReceivedOffer& offer, Route::Choice choice, OpenedOffer opened,
             protocol::TargetPlan plan);
  void Abort(const OfferId& id);
  bool LacksRoom(const OfferId& id) const;
  // Null unless it is being fetched.
  const Region* TargetOf(const OfferId& id) const;
  void Finish(const OfferId& id, std::optional<Error> failure);
  // Passes on the fetches that have finished, and looks for room for those whose turn it is.
  // Returns whether to call it again at once.
  bool Advance(const protocol::SessionTable& sessions);
  bool has_work() const { return !finished_.empty() || !room_queues_.empty(); }
  bool holds_lent_targets() const;
  base::Time next_due() const { return next_due_; }
  // Only once no channel can write any more.
  void Clear();

 private:
  enum class State : std::uint8_t { kFindingRoom, kFetching, kAborting };

  struct Fetch {
    ReceivedOffer Offer(const OfferId& id) const {
      return {id, choice.channel->traits().name, descriptor, size, request_id, answers_get};
    }

    Route::Choice choice;
    std::string descriptor;
    std::uint64_t size = 0;
    std::string request_id;
    bool answers_get = false;
    std::shared_ptr<void> hold;
    std::shared_ptr<const protocol::BackupOffer> backup;
    base::Time since;
    protocol::TargetPlan plan;
    Region target;
    State state = State::kFindingRoom;
    bool in_channel = false;  // The channel has yet to call Finish.
  };

  bool AdvanceFetches(const protocol::SessionTable& sessions);
  void GiveTurns();
  void OnRoom(const RoomQueue::Turn& turn, Region room, std::optional<Error> failure);
  void LeaveRoomQueue(const OfferId& id);
  void StartWithRoom(const OfferId& id, Fetch& fetch, Region room);
  void StartChannel(const OfferId& id, Fetch& fetch);
  bool FallBack(const OfferId& id, Fetch& fetch);

  const Profile& self_;
  const Routes& routes_;
  Environment& environment_;
  std::map<OfferId, Fetch> fetches_;
  std::map<PeerId, RoomQueue> room_queues_;
  base::Time next_due_ = base::kNever;
  std::vector<std::pair<OfferId, std::optional<Error>>> finished_;
};

}  // namespace tensorferry::channel
