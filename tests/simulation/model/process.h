#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "protocol/host.h"
#include "protocol/node.h"
#include "simulation/model/handoff.h"
#include "simulation/model/ledger.h"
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

// A real Node, and a Host that treats it as an endpoint's does.
class Process : private protocol::Host {
 public:
  enum class State : std::uint8_t { kOpen, kClosing, kClosed, kDead };

  Process(const Setting& setting, PeerId id, std::string name, std::uint64_t machine);

  PeerId id() const { return profile_.peer.instance; }
  const std::string& name() const { return profile_.peer.name; }
  State state() const { return state_; }
  bool paused() const { return world_.now() < paused_until_; }
  Arena& arena() { return arena_; }
  // Until it has closed or died.
  protocol::Node& node() { return *node_; }

  // Runs `event` on the Node at `when`, or on waking, unless the Node has gone by then.
  void At(Time when, World::Event event);
  // The same at once, for a process that is awake.
  void Step(const World::Event& event);

  void Pause(Duration span);
  void Close();
  void Crash();

  void OnHello(const Process& peer);
  void OnHangUp(PeerId peer);

  // The session with `peer`, if it can take a message now.
  protocol::Session* Usable(PeerId peer);
  bool HasBeenUp(PeerId peer) const { return have_been_up_.contains(peer); }  // In this session.
  // Embeds, lends or leaves to be pulled. The post must then be sent.
  protocol::Post Address(PeerId to, protocol::Parcel parcel, bool exclusive);

 private:
  void Transmit(PeerId to, const pb::Frame& frame) override;
  void TransmitChunk(PeerId to, const pb::Frame& frame, Payload bytes) override;
  bool HasPassed(PeerId to, const protocol::Loan& loan) override;
  std::optional<Payload> FindLent(PeerId to, const protocol::Loan& loan) override;
  void Recall(PeerId to) override;
  protocol::Borrowed Borrow(PeerId from, const protocol::Loan& loan, std::uint64_t size) override;
  void FindRoom(protocol::LandingId landing, std::uint64_t size, const std::string&) override;
  void Copy(protocol::LandingId landing, Payload from, Payload to) override;
  void Serve(protocol::Grant grant) override;
  void OnPeer(const protocol::Profile& peer, protocol::PeerState state,
              std::string_view why) override;
  void OnReceived(const protocol::InboundMessage& letter) override;
  void OnLateFailure(const protocol::EntryId& message, const Error& error) override;
  void OnMalformed(const Peer& from, std::string_view why) override;

  void Wake();
  void Settle();
  void NoteCancellations();
  void Stop(State state);
  void Reply(protocol::Grant& grant);
  protocol::Session* Pulling(protocol::LandingId landing);

  World& world_;
  Network& network_;
  Ledger& ledger_;
  const std::uint64_t machine_;
  const protocol::Profile profile_;
  State state_ = State::kOpen;
  Arena arena_;
  std::optional<protocol::Node> node_;

  std::uint64_t unknown_losses_ = 0;
  Time timer_ = base::kNever;
  Time paused_until_;
  std::vector<World::Event> backlog_;
  Time close_by_ = base::kNever;

  std::map<PeerId, std::unique_ptr<Handoff>> lending_;
  std::map<PeerId, Handoff*> borrowing_;
  std::set<PeerId> hung_up_;
  std::set<PeerId> have_been_up_;
  std::map<std::string, PeerId> last_of_name_;
  std::map<PeerId, Lane> rooms_;
  Lane copies_;
};

// A message's pattern is painted with a tag, which travels as its meta.
inline std::uint64_t TagOf(const protocol::MessageHeader& contents) {
  return std::stoull(contents.meta);
}

}  // namespace tensorferry::simulation
