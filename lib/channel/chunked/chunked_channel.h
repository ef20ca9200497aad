#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>

#include "channel/channel.h"

namespace tensorferry::channel {

// The receiver pulls the payload in chunks, which travel as frames. It reaches every peer, so it is
// the last resort of all other channels.
class ChunkedChannel final : public Channel {
 public:
  // Copies a chunk to its place, on a background thread.
  using CopyChunk = std::function<void(const Region& from, const Region& to)>;

  ChunkedChannel(Host& host, CopyChunk copy);

  Reach Connect(const Profile& peer) override;
  void Disconnect(PeerId peer) override { stall_times_.erase(peer); }
  std::optional<Path> PathFor(const PayloadType& type) const override;
  std::shared_ptr<Offer> MakeOffer(PeerId to, Payload payload, bool exclusive) override;
  OpenedOffer Open(const ReceivedOffer& offer) override;
  void Fetch(const ReceivedOffer& offer, Payload target) override;
  void Abort(const OfferId& offer) override;
  void OnFrame(const OfferId& offer, std::string_view body, const Region* bytes) override;
  void OnReconnect(PeerId peer) override;
  void Tick() override;

 private:
  // copied <= arrived <= asked <= the target's size.
  struct Pull {
    Region target;
    std::uint64_t asked = 0;
    std::uint64_t arrived = 0;
    std::uint64_t copied = 0;
    std::optional<std::uint64_t> overtaken_at;  // The value of `arrived` when that last happened.
    bool aborted = false;
  };
  // Those from one peer.
  struct Pulls {
    std::map<OfferId, Pull> by_offer;
    base::Time stalls_at = base::kNever;  // If no chunk comes by then, we ask again.
  };

  void ServePull(const OfferId& offer, std::uint64_t offset, std::uint64_t size);
  void ReceiveChunk(const OfferId& offer, std::uint64_t offset, const Region& bytes);
  void OnCopied(const OfferId& offer, std::uint64_t size);
  Pull* FindPull(const OfferId& offer);
  void FinishIfIdle(const OfferId& offer, const Pull& pull);
  void AskForMore(PeerId peer);

  Host& host_;
  const CopyChunk copy_;
  std::map<PeerId, Duration> stall_times_;
  std::map<PeerId, Pulls> pulls_;
};

}  // namespace tensorferry::channel
