#include "gateway/routing/affinity.h"

#include <xxhash.h>

namespace tensorferry::gateway {
namespace {

constexpr std::size_t kMostSessions = 65'536;

}  // namespace

std::shared_ptr<Affinity> Sessions::Use(const std::string& name) {
  const std::uint64_t id = XXH3_64bits(name.data(), name.size());
  if (const auto found = by_id_.find(id); found != by_id_.end()) {
    by_use_.splice(by_use_.begin(), by_use_, found->second);
    return by_use_.front();
  }
  if (by_use_.size() == kMostSessions) {
    by_id_.erase(by_use_.back()->id);
    by_use_.pop_back();
  }
  by_use_.push_front(std::make_shared<Affinity>(Affinity{.id = id}));
  by_id_.emplace(id, by_use_.begin());
  return by_use_.front();
}

}  // namespace tensorferry::gateway
