#include "protocol/inbox/unknown_losses.h"

#include "base/hot_path.h"

#include <fmt/core.h>

#include <string>

namespace tensorferry::protocol {
namespace {

constexpr std::size_t kMaxLosses = 4096;
// A request that is forgotten is told again.
constexpr std::size_t kMaxToldRequests = 16384;

}  // namespace

TF_RARE_PATH void UnknownLosses::Add(const InboundMessage& gap) {
  if (losses_.size() >= kMaxLosses) losses_.pop_front();
  losses_.push_back({gap.sender,
                     gap.gap.value(),
                     gap.serial,
                     base::After(gap.arrived, ttl_),
                     {kMaxToldRequests, Duration::max()}});
}

std::optional<InboundMessage> UnknownLosses::Take(const Filter& filter, const InboundMessage* next,
                                                  const std::function<bool(PeerId)>& has_sent,
                                                  Time now) {
  const std::string name = fmt::format("{} {}", filter.request_id ? "request" : "key",
                                       filter.request_id.value_or(filter.key.value_or("")));
  for (Loss& loss : losses_) {
    const PeerId sender = loss.sender->instance;
    const bool concerned = next != nullptr
                               ? next->sender->instance == sender && next->serial > loss.serial &&
                                     next->arrived <= loss.until
                               : now <= loss.until && (filter.sender || has_sent(sender));
    if (!concerned || !filter.Admits(*loss.sender) || loss.told.Find(name) != nullptr) continue;
    loss.told.Touch(name, now);
    return filter.Gap(loss.sender, loss.error);
  }
  return std::nullopt;
}

void UnknownLosses::Expire(Time now) {
  while (!losses_.empty() && losses_.front().until < now) losses_.pop_front();
}

}  // namespace tensorferry::protocol
