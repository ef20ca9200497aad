#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

// The two ends of an edge, with no I/O and no lock.
namespace tensorferry::pipeline::flow {

// Numbers an edge's messages, keeps them until their receiver has started, and counts its credit.
template <typename Item>
class Outlet {
 public:
  // An edge to the client needs no direction, and keeps nothing.
  Outlet(std::uint64_t window, bool leads_to_client)
      : window_(window), is_directed_(leads_to_client), keeps_(!leads_to_client) {}

  bool keeps() const { return keeps_; }
  std::uint32_t attempt() const { return attempt_; }
  std::uint64_t next_serial() const { return count_; }
  // Whether the sender must wait. The last message is not counted, so that the sender of one large
  // message can go on to its end.
  bool is_blocked() const { return std::cmp_greater_equal(unread_, window_ + last_cost_); }

  std::int64_t unread() const { return unread_; }

  // For a message that the caller has sent itself, which it may unless the outlet keeps().
  void Count(std::uint64_t cost) {
    ++count_;
    last_cost_ = cost;
    unread_ += static_cast<std::int64_t>(cost);
  }

  void Add(Item item, std::uint64_t cost) {
    items_.push_back({count_, std::move(item)});
    Count(cost);
  }

  // From now on the edge leads to the replica of this attempt. False if that is old news.
  bool Direct(std::uint32_t attempt) {
    if (!keeps_ || attempt <= attempt_) return false;
    attempt_ = attempt;
    is_directed_ = true;
    sent_ = 0;
    return true;
  }

  // Calls send(serial, item) for each that the present receiver has not been sent.
  template <typename Send>
  void Flush(const Send& send) {
    if (!is_directed_) return;
    for (; sent_ < items_.size(); ++sent_) send(items_[sent_].first, items_[sent_].second);
    if (!keeps_) Clear();
  }

  // Only a receiver that has started gives credit.
  void Grant(std::uint64_t cost) {
    unread_ -= static_cast<std::int64_t>(std::min<std::uint64_t>(cost, INT64_MAX / 1024));
    keeps_ = false;
    Clear();
  }

  void Clear() {
    items_.clear();
    sent_ = 0;
  }

 private:
  const std::uint64_t window_;
  bool is_directed_;
  bool keeps_;
  std::uint32_t attempt_ = 0;
  std::vector<std::pair<std::uint64_t, Item>> items_;
  std::size_t sent_ = 0;
  std::uint64_t count_ = 0;
  std::uint64_t last_cost_ = 0;
  std::int64_t unread_ = 0;  // Credit can arrive before its message has been counted.
};

// Checks that an edge's messages are all there, and gives credit for those that have been read.
class Inlet {
 public:
  explicit Inlet(std::uint64_t window) : window_(window) {}

  // False if an earlier one is missing.
  bool Accept(std::uint64_t serial) { return serial == count_++; }

  // The credit that is due: 0 until it is half the window.
  std::uint64_t Read(std::uint64_t cost) {
    read_ += cost;
    return read_ < window_ / 2 ? 0 : std::exchange(read_, 0);
  }

 private:
  const std::uint64_t window_;
  std::uint64_t count_ = 0;
  std::uint64_t read_ = 0;
};

}  // namespace tensorferry::pipeline::flow
