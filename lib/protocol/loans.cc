#include "protocol/loans.h"

#include <utility>

namespace tensorferry::protocol {

std::uint64_t Loans::Lend(Payload payload) {
  bytes_ += payload.size;
  outstanding_.emplace_hint(outstanding_.end(), ++last_id_, std::move(payload));
  return last_id_;
}

bool Loans::Release(LoanRange range) {
  bool any = false;
  for (auto it = outstanding_.lower_bound(range.first);
       it != outstanding_.end() && it->first <= range.last; it = outstanding_.erase(it)) {
    bytes_ -= it->second.size;
    any = true;
  }
  return any;
}

std::optional<Payload> Loans::Find(std::uint64_t id) const {
  const auto found = outstanding_.find(id);
  if (found == outstanding_.end()) return std::nullopt;
  return found->second;
}

}  // namespace tensorferry::protocol
