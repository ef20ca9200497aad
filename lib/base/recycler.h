#pragma once

#include <cstddef>
#include <iterator>
#include <list>
#include <memory>

namespace tensorferry::base {

// Hands out objects again once their other owners have let go, which spares a steady flow of
// messages the allocator. An object keeps its old contents. One thread at a time may call it, and
// owners may let go on any thread, even after it has gone.
template <typename T>
class Recycler {
 public:
  // It keeps objects of at most `max_bytes` in all.
  explicit Recycler(std::size_t max_bytes) : max_bytes_(max_bytes) {}

  Recycler(const Recycler&) = delete;
  Recycler& operator=(const Recycler&) = delete;

  // An object that was made for `bytes` or a little more, or else the result of `make(bytes)`.
  template <typename Make>
  std::shared_ptr<T> Take(std::size_t bytes, const Make& make) {
    if (kept_.empty()) return Add(bytes, make);
    // The newest is the likeliest to be in the cache, and the oldest to be free.
    if (!newest_->Serves(bytes)) {
      const Place oldest = After(newest_);
      if (!oldest->Serves(bytes)) return Add(bytes, make);
      newest_ = oldest;
    }
    return newest_->object;
  }

 private:
  static constexpr std::size_t kGrain = 64;
  static constexpr std::size_t kOverhead = 256;

  struct Kept {
    // Copying `object` afterwards is what orders the last owner's accesses before the next one's.
    bool is_free() const { return object.use_count() == 1; }
    bool Serves(std::size_t wanted) const {
      return bytes >= wanted && bytes <= 2 * wanted + kOverhead && is_free();
    }

    std::shared_ptr<T> object;
    std::size_t bytes = 0;
  };

  using Place = typename std::list<Kept>::iterator;

  Place After(Place place) { return ++place == kept_.end() ? kept_.begin() : place; }

  template <typename Make>
  [[gnu::noinline]] std::shared_ptr<T> Add(std::size_t bytes, const Make& make) {
    // One that has the wrong size, or is held for longer than the next, would keep the rest from
    // use.
    if (kept_.size() > 1 && (After(newest_)->is_free() || After(After(newest_))->is_free()))
      DropOldest();
    bytes = (bytes + kGrain - 1) / kGrain * kGrain;
    newest_ = kept_.insert(kept_.empty() ? kept_.end() : std::next(newest_), {make(bytes), bytes});
    bytes_ += bytes + kOverhead;
    while (bytes_ > max_bytes_ && kept_.size() > 1) DropOldest();
    return newest_->object;
  }

  void DropOldest() {
    bytes_ -= After(newest_)->bytes + kOverhead;
    kept_.erase(After(newest_));
  }

  const std::size_t max_bytes_;
  std::list<Kept> kept_;  // A circle, in the order in which they were last handed out.
  Place newest_;
  std::size_t bytes_ = 0;
};

}  // namespace tensorferry::base
