#include "channel/shm/loans.h"

#include <utility>

namespace tensorferry::channel {

std::uint64_t Loans::Lend(Region payload) {
  outstanding_.emplace_hint(outstanding_.end(), ++last_id_, std::move(payload));
  return last_id_;
}

bool Loans::Release(LoanRange range) {
  if (range.first > range.last) return false;
  const auto first = outstanding_.lower_bound(range.first);
  const auto end = outstanding_.upper_bound(range.last);
  const bool any = first != end;
  outstanding_.erase(first, end);
  return any;
}

const Region* Loans::Find(std::uint64_t id) const {
  const auto found = outstanding_.find(id);
  return found == outstanding_.end() ? nullptr : &found->second;
}

}  // namespace tensorferry::channel
