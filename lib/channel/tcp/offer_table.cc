#include "channel/tcp/offer_table.h"

#include <cstring>
#include <string>
#include <utility>

namespace tensorferry::channel::tcp {

class OfferTable::Listed final : public PlainOffer {
 public:
  Listed(const Channel& channel, const Region& payload, std::shared_ptr<OfferTable> table,
         std::uint64_t number)
      : PlainOffer(channel, payload.runs(),
                   std::string(reinterpret_cast<const char*>(&number), sizeof number)),
        table_(std::move(table)),
        number_(number) {}

  ~Listed() override {
    const base::MutexLock lock(table_->mutex_);
    table_->entries_.erase(number_);
    table_->changed_.notify_all();
  }

  Payload source() const override {
    const base::MutexLock lock(table_->mutex_);
    const Entry& entry = table_->entries_.at(number_);
    return entry.staged == entry.payload.size ? PlainOffer::source() : Payload();
  }

  void OnStaged(std::uint64_t size) override {
    const base::MutexLock lock(table_->mutex_);
    table_->entries_.at(number_).staged = size;
    table_->changed_.notify_all();
  }

 private:
  const std::shared_ptr<OfferTable> table_;
  const std::uint64_t number_;
};

std::shared_ptr<Offer> OfferTable::Add(const Channel& channel, PeerId to, const Region& payload,
                                       std::uint64_t staged) {
  const base::MutexLock lock(mutex_);
  entries_[++last_number_] = {to, payload, staged};
  return std::make_shared<Listed>(channel, payload, shared_from_this(), last_number_);
}

std::uint64_t OfferTable::NumberOf(const ReceivedOffer& offer) {
  std::uint64_t number = 0;
  if (offer.descriptor.size() != sizeof number) throw Corrupt("its offer is malformed");
  std::memcpy(&number, offer.descriptor.data(), sizeof number);
  return number;
}

void OfferTable::WakeAll() const {
  const base::MutexLock lock(mutex_);
  changed_.notify_all();
}

Region OfferTable::Await(PeerId peer, const Piece& piece, const Stream& stream) const {
  base::MutexLock lock(mutex_);
  while (true) {
    const auto found = entries_.find(piece.offer);
    if (found == entries_.end() || found->second.to != peer || stream.is_shut_down()) return {};
    const auto& [to, payload, staged] = found->second;
    if (piece.size > Piece::kMaxBytes || piece.offset > payload.size ||
        piece.size > payload.size - piece.offset) {
      throw Corrupt("it asked for bytes from outside a message");
    }
    if (piece.offset + piece.size <= staged) return payload;
    changed_.wait(lock);
  }
}

void OfferTable::Serve(PeerId peer, Stream& stream) const {
  stream.TimeOutOnlyWrites();
  while (true) {
    Piece piece;
    stream.Read(std::as_writable_bytes(std::span(&piece, 1)));
    // This keeps the slot from reuse until the kernel has its own copy, so no confirmation is
    // needed.
    const Region payload = Await(peer, piece, stream);
    if (payload.size == 0) piece.size = 0;
    stream.Write(std::as_bytes(std::span(&piece, 1)), piece.size != 0);
    for (std::uint64_t done = 0; done < piece.size;) {
      const Region run = payload.RunFrom(piece.offset + done, piece.size - done);
      done += run.size;
      stream.Write({run.data, run.size}, done < piece.size);
    }
  }
}

}  // namespace tensorferry::channel::tcp
