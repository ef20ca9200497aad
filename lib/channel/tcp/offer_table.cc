#include "channel/tcp/offer_table.h"

#include <cstring>
#include <string>
#include <utility>

#include "channel/tcp/piece.h"

namespace tensorferry::channel::tcp {

class OfferTable::Listed final : public PlainOffer {
 public:
  Listed(const Channel& channel, const Region& payload, std::shared_ptr<OfferTable> table,
         std::uint64_t number)
      : PlainOffer(channel, {&payload, 1},
                   std::string(reinterpret_cast<const char*>(&number), sizeof number)),
        table_(std::move(table)),
        number_(number) {}

  ~Listed() override {
    const base::MutexLock lock(table_->mutex_);
    table_->entries_.erase(number_);
  }

 private:
  const std::shared_ptr<OfferTable> table_;
  const std::uint64_t number_;
};

std::shared_ptr<Offer> OfferTable::Add(const Channel& channel, PeerId to, const Region& payload) {
  const base::MutexLock lock(mutex_);
  entries_[++last_number_] = {to, payload};
  return std::make_shared<Listed>(channel, payload, shared_from_this(), last_number_);
}

std::uint64_t OfferTable::NumberOf(const ReceivedOffer& offer) {
  std::uint64_t number = 0;
  if (offer.descriptor.size() != sizeof number) throw Corrupt("its offer is malformed");
  std::memcpy(&number, offer.descriptor.data(), sizeof number);
  return number;
}

Region OfferTable::Find(PeerId peer, std::uint64_t number) const {
  const base::MutexLock lock(mutex_);
  const auto found = entries_.find(number);
  return found != entries_.end() && found->second.to == peer ? found->second.payload : Region();
}

void OfferTable::Serve(PeerId peer, Stream& stream) const {
  stream.TimeOutOnlyWrites();
  while (true) {
    Piece piece;
    stream.Read(std::as_writable_bytes(std::span(&piece, 1)));
    // This keeps the slot from reuse until the kernel has its own copy, so no confirmation is
    // needed.
    const Region payload = Find(peer, piece.offer);
    if (payload.size == 0) {
      piece.size = 0;
    } else if (piece.size > Piece::kMaxBytes || piece.offset > payload.size ||
               piece.size > payload.size - piece.offset) {
      throw Corrupt("it asked for bytes from outside a message");
    }
    stream.Write(std::as_bytes(std::span(&piece, 1)), piece.size != 0);
    if (piece.size != 0) stream.Write({payload.data + piece.offset, piece.size});
  }
}

}  // namespace tensorferry::channel::tcp
