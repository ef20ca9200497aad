#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "channel/channel_set.h"
#include "protocol/node.h"
#include "simulation/model/ledger.h"
#include "simulation/model/loan_channel.h"
#include "simulation/model/memory.h"
#include "simulation/model/network.h"
#include "simulation/model/world.h"

namespace tensorferry::simulation {

// Each process takes this, or twice this.
inline constexpr Duration kPeerTimeout = 400ms;
// How long a Node remembers a request.
inline constexpr Duration kRequestTtl = kPeerTimeout / 2;

inline const std::array<std::string, 3> kRequests = {"a", "b", "c"};

// What the processes of one run share.
struct Setting {
  World& world;
  Network& network;
  Ledger& ledger;
  std::function<std::byte*()> take_block;
};

// A real Node and a real ChannelSet, and a host that treats them as an endpoint's does. Of its
// channels, embedded and chunked are real too.
class Process : private protocol::Host, private channel::Environment {
 public:
  enum class State : std::uint8_t { kOpen, kClosing, kClosed, kDead };

  Process(const Setting& setting, PeerId id, std::string name, std::uint64_t machine);

  PeerId id() const { return profile_.peer.instance; }
  const std::string& name() const { return profile_.peer.name; }
  State state() const { return state_; }
  bool paused() const { return world_.now() < paused_until_; }
  Arena& arena() { return arena_; }
  std::uint64_t machine() const { return machine_; }
  bool is_running() const { return node_.has_value(); }
  // These last until it has closed or died.
  LoanChannel& loans() { return *loans_; }
  channel::Channel& remote_reads() { return *remote_reads_; }
  protocol::Node& node() { return *node_; }

  // Runs `event` on the Node at `when`, or on waking, unless the Node has gone by then.
  void At(Time when, World::Event event);
  // The same at once, for a process that is awake.
  void Step(const World::Event& event);

  void Pause(Duration span);
  void Close();
  void Crash();

  Handoff& NewHandoff(Process& borrower) { return handoffs_.emplace_back(world_, *this, borrower); }
  void OnHello(const Process& peer);
  void OnHangUp(PeerId peer);

  // The session with `peer`, if it can take a message now.
  protocol::Session* Usable(PeerId peer);
  bool HasBeenUp(PeerId peer) const { return have_been_up_.contains(peer); }  // In this session.
  // Offers the payload on a channel picked at random. The message must then be sent.
  protocol::OutboundMessage Prepare(PeerId to, protocol::StagedMessage staged, bool exclusive);

 private:
  void Transmit(PeerId to, const pb::Frame& frame, const Region* bytes) override;
  void Transmit(PeerId to, const protocol::Batch& batch) override;
  // Nothing waits here: a worker looks whenever it likes.
  void Wake(const protocol::Topic& /*topic*/) override {}
  void WakeReceivers(const protocol::InboundMessage& /*message*/) override {}
  void Serve(protocol::Grant grant) override;
  void OnPeer(const protocol::Profile& peer, protocol::PeerState state,
              std::string_view why) override;
  void OnReceived(const protocol::InboundMessage& message) override;
  void OnLateFailure(const protocol::EntryId& message, const Error& error) override;
  void OnMalformed(PeerId from, std::string_view why) override;

  void FindRoom(RoomRequest request) override;
  bool GivesRoomInOrder() const override { return id() % 2 == 0; }
  Time now() const override { return world_.now(); }
  void RunInBackground(const std::string& queue, std::function<void()> work,
                       std::function<void()> then) override;
  void CountFallback(std::string_view reason, std::uint64_t count) override;
  bool IsClosing() const override { return false; }

  std::vector<std::unique_ptr<channel::Channel>> MakeChannels(channel::Host& host);
  void Wake();
  void RunPending();
  void NoteCancellations();
  void Stop(State state);
  void Reply(protocol::Grant& grant);

  World& world_;
  Network& network_;
  Ledger& ledger_;
  const std::uint64_t machine_;
  protocol::Profile profile_;
  State state_ = State::kOpen;
  Arena arena_;
  std::deque<Handoff> handoffs_;  // Views and events point into them, so they outlast the channels.
  channel::ChannelSet channels_{profile_, *this};
  std::optional<protocol::Node> node_;
  channel::Channel* embedded_ = nullptr;
  LoanChannel* loans_ = nullptr;
  channel::Channel* remote_reads_ = nullptr;
  channel::Channel* chunked_ = nullptr;

  std::uint64_t unknown_losses_ = 0;
  Time timer_ = base::kNever;
  Time paused_until_;
  std::vector<World::Event> backlog_;
  Time close_by_ = base::kNever;

  std::set<PeerId> hung_up_;
  std::set<PeerId> have_been_up_;
  std::map<std::string, PeerId> last_of_name_;
  OrderedDelay copies_;
};

// A message's pattern is painted with a tag, which travels as its meta.
inline std::uint64_t TagOf(const protocol::MessageHeader& header) {
  return std::stoull(header.meta);
}

}  // namespace tensorferry::simulation
