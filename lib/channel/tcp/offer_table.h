#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>

#include "base/mutex.h"
#include "channel/channel.h"
#include "channel/piece.h"
#include "channel/tcp/stream.h"

namespace tensorferry::channel::tcp {

// The sender's side of the bytes: the payloads on offer, where a link's threads can find them.
// Thread-safe.
class OfferTable : public std::enable_shared_from_this<OfferTable> {
 public:
  // The payload stays in the table for as long as the result lives. Its first `staged` bytes are in
  // place.
  std::shared_ptr<Offer> Add(const Channel& channel, PeerId to, const Region& payload,
                             std::uint64_t staged);
  // The number in an offer's descriptor. Throws Corrupt.
  static std::uint64_t NumberOf(const ReceivedOffer& offer);

  // Answers what `peer` asks for on `stream`, until that throws.
  void Serve(PeerId peer, Stream& stream) const;
  // Has those that wait for staging notice a Stream::Shutdown.
  void WakeAll() const;

 private:
  class Listed;
  struct Entry {
    PeerId to = 0;
    Region payload;
    std::uint64_t staged = 0;
  };

  // Waits until the piece is staged, and returns its whole payload. Empty unless that is on offer
  // to that peer. Throws Corrupt.
  Region Await(PeerId peer, const Piece& piece, const Stream& stream) const;

  mutable base::Mutex mutex_;
  mutable std::condition_variable changed_;
  std::map<std::uint64_t, Entry> entries_ TF_GUARDED_BY(mutex_);
  std::uint64_t last_number_ TF_GUARDED_BY(mutex_) = 0;
};

}  // namespace tensorferry::channel::tcp
