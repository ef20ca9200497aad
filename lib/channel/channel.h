#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "protocol/host.h"

// A channel is one way for payloads to travel. docs/channels.md explains how to write one.
namespace tensorferry::channel {

using protocol::MemoryKind;
using protocol::Offer;
using protocol::OpenedOffer;
using protocol::Origin;
using protocol::Payload;
using protocol::PeerId;
using protocol::Profile;
using protocol::ReceivedOffer;
using protocol::Region;

// Names one offer, at its sender or at its receiver. `peer` is the other side.
using OfferId = protocol::EntryId;

// What is known of a payload before anything has been copied.
struct PayloadType {
  static PayloadType Of(const Region& payload) {
    return {payload.size, payload.kind, payload.origin, payload.runs().size()};
  }

  std::uint64_t size = 0;
  MemoryKind kind = MemoryKind::kHeap;
  Origin origin = Origin::kSlot;
  std::size_t regions = 1;
  std::uint64_t backlog = 0;  // Our messages that the receiver has yet to read.
};

struct ScratchOffer {
  std::shared_ptr<Offer> offer;
  std::byte* data = nullptr;
};

// Whether a channel can take our payloads to one peer. The endpoint itself checks that both list
// it.
struct Reach {
  bool usable = true;
  bool same_node = false;  // Lets the peer be found by its bare name. Set it only with proof.
  // Set these if it cannot, or only in part: a label of path_fallbacks_total, and text for people.
  std::string reason;
  std::string detail;
  bool is_fault = false;  // The reason is worth a warning.
};

class Channel;

// What the endpoint does for its channels. Call it only under the endpoint's lock: from a method of
// Channel, a handler of the poller, or the `then` of RunInBackground. It never calls a channel back
// before it returns, except for Offer::ready and Offer::descriptor. So Fetch may call FinishFetch
// at once, and a `then` may start another job.
class Host {
 public:
  virtual ~Host() = default;

  virtual const Profile& self() const = 0;
  virtual base::Time now() const = 0;
  // Has Channel::Tick called no later than `when`.
  virtual void TickBy(base::Time when) = 0;
  // Runs `work` without the lock, and then `then` with it. Neither may throw. Jobs of one `queue`
  // run in order, and every job has ended before the channel is destroyed.
  virtual void RunInBackground(const std::string& queue, std::function<void()> work,
                               std::function<void()> then) = 0;

  // The same payload on offer by the peer's next channel after `first`, which its receiver can then
  // fall back on. Null if there is none, or if that one `fetches_any_offer`.
  virtual std::shared_ptr<Offer> MakeBackupOffer(const Channel& first, PeerId to,
                                                 Payload payload) = 0;

  // Ends a fetch, whether it succeeded, failed or was aborted. Nothing may write to its target
  // afterwards. After a failure, the backup offer or the next channel that fetches any offer is
  // tried, unless that is Expired, which says that the sender no longer holds the offer.
  virtual void FinishFetch(const OfferId& offer, std::optional<Error> failure) = 0;
  // The first `size` bytes of a fetch are in its target, and are right. For an offer that
  // `answers_get`, this lets the reader start on them. A channel need not call it.
  virtual void OnArrival(const OfferId& offer, std::uint64_t size) = 0;
  // An offer that we made, or null once it is no longer held.
  virtual Offer* FindOffer(const OfferId& offer) = 0;
  // Call it when Offer::ready may have become true.
  virtual void OnOfferReady(PeerId to) = 0;
  // Sends to Channel::OnFrame at the peer. It may be lost, repeated or overtaken. `bytes` is null,
  // or up to protocol::kChunkBytes that go without a copy.
  virtual void SendFrame(std::string_view channel, const OfferId& offer, std::string body,
                         const Region* bytes) = 0;

  // When the last frame came from the peer. Unset if there is no session with it.
  virtual std::optional<base::Time> LastHeard(PeerId peer) const = 0;
  // For a channel that has proof. It does call channels back, so use it only from Tick.
  virtual void OnPeerDied(PeerId peer) = 0;
  // Adds to path_fallbacks_total. A count of 0 makes the label appear from the start.
  virtual void CountFallback(std::string_view reason, std::uint64_t count) = 0;
  // Counts and logs input that was refused. `from` may be 0.
  virtual void OnMalformed(PeerId from, std::string_view why) = 0;
};

// Every method is called under the endpoint's lock, and must not block or copy a large payload.
class Channel {
 public:
  // What does not depend on the peer or the payload.
  struct Traits {
    std::string_view name;  // A literal. It goes over the wire, and into the `channels` setting.
    // The receiver reads the sender's memory in place, so it needs no room of its own.
    bool lends = false;
    // Its reads do not notice when the sender frees the memory. The protocol then delivers them
    // only after the sender has confirmed that it held the offer throughout.
    bool needs_confirmation = false;
    // Fetch needs no descriptor, so it can stand in for another channel that has failed.
    bool fetches_any_offer = false;
    // Fetch takes a target of several regions, in any host memory. A get's tensors then go straight
    // into its caller's memory. Other channels get one region, in a slot.
    bool fills_any_memory = false;
    // It carries small payloads that were never staged, and so is always on. No other channel is
    // asked about Origin::kScratch.
    bool takes_scratch = false;
  };

  explicit Channel(Traits traits) : traits_(traits) {}
  // Nothing may write to a target once this has returned.
  virtual ~Channel() = default;
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;

  const Traits& traits() const { return traits_; }

  // What peers find under this channel's name in Profile::channels. It is asked once, at start.
  virtual std::string Advertise() const { return {}; }
  // A session with the peer opens. This is called even if the peer lacks the channel.
  virtual Reach Connect(const Profile& /*peer*/) { return {}; }
  // Why it cannot carry payloads to or from a connected peer for now, or empty. For reports only.
  virtual std::string Trouble(PeerId /*peer*/) const { return {}; }
  // The peer is gone for good.
  virtual void Disconnect(PeerId /*peer*/) {}

  // The path that such a payload would report, or nothing if the channel cannot carry it. This one
  // method can also be called without the lock.
  virtual std::optional<Path> PathFor(const PayloadType& type) const = 0;
  // For a channel that carries MemoryKind::kDevice: why a connected peer cannot read our GPU of
  // that ordinal, as a label of path_fallbacks_total, or empty.
  virtual std::string_view GpuObstacle(PeerId /*peer*/, int /*ordinal*/) const { return {}; }
  // `exclusive`: nobody else will read these bytes, so the receiver may write to them.
  virtual std::shared_ptr<Offer> MakeOffer(PeerId to, Payload payload, bool exclusive) = 0;
  // The same before the bytes are staged, for a channel that can move them as Offer::OnStaged
  // reports them. Null if it cannot.
  virtual std::shared_ptr<Offer> MakeProvisionalOffer(PeerId /*to*/, Payload /*payload*/) {
    return nullptr;
  }
  // For a channel that `takes_scratch`: an offer with room of its own, which the caller fills.
  virtual ScratchOffer MakeScratchOffer(std::uint64_t /*size*/) { return {}; }

  // Checks a peer's descriptor, and says which path it takes. If the bytes can be had at once, it
  // gives them too. Throws Corrupt for a descriptor that makes no sense.
  virtual OpenedOffer Open(const ReceivedOffer& offer) = 0;
  // Otherwise the endpoint finds room, and this starts to fill `target`. It must lead to exactly
  // one Host::FinishFetch. The target's memory stays valid until then, but the arguments do not.
  virtual void Fetch(const ReceivedOffer& /*offer*/, Payload /*target*/) {}
  // The fetch is no longer wanted. It should end soon, and must still end with FinishFetch.
  virtual void Abort(const OfferId& /*offer*/) {}

  virtual void OnFrame(const OfferId& /*offer*/, std::string_view /*body*/,
                       const Region* /*bytes*/) {}
  // Frames to and from the peer may have been lost.
  virtual void OnReconnect(PeerId /*peer*/) {}
  // The peer has been given up, and every offer to it is about to be dropped.
  virtual void OnRevoke(PeerId /*peer*/) {}
  // Called when any channel's Host::TickBy is due. It must ask again for what it still needs.
  virtual void Tick() {}

  // One of our segments will never be used again.
  virtual void OnSegmentRetired(std::uint64_t /*segment*/) {}
  // Whether the peer is known to have exited, though its last frames may still be on their way.
  virtual bool HasHungUp(PeerId /*peer*/) const { return false; }
  // Visits the memory of ours that peers hold beyond its offer.
  virtual void ForEachLoan(const std::function<void(PeerId, const Region&)>& /*visit*/) const {}

  std::uint64_t received_bytes = 0;  // The endpoint counts these.

 private:
  const Traits traits_;
};

// An offer that just holds its payload, and whose descriptor does not change.
class PlainOffer : public Offer {
 public:
  PlainOffer(const Channel& channel, Payload payload, std::string descriptor = {})
      : channel_(channel.traits().name),
        regions_(payload.begin(), payload.end()),
        descriptor_(std::move(descriptor)) {}

  std::string_view channel() const override { return channel_; }
  std::string_view descriptor() const override { return descriptor_; }
  Payload source() const override { return regions_; }

 private:
  const std::string_view channel_;
  const std::vector<Region> regions_;
  const std::string descriptor_;
};

}  // namespace tensorferry::channel
