#include "protocol/session/templates.h"

#include "base/hot_path.h"

#include <algorithm>
#include <utility>

namespace tensorferry::protocol {

std::uint32_t Templates::Find(const OutboundMessage& message) {
  const MessageHeader& header = *message.header;
  const auto fits = [&](const Template& known) {
    return known.number != 0 && known.layout == header.layout && known.ttl == message.ttl &&
           known.has_checksum == header.checksum.has_value() &&
           known.channel == message.offer->channel();
  };
  if (last_found_ >= slots_.size() || !fits(slots_[last_found_]))
    last_found_ = std::ranges::find_if(slots_, fits) - slots_.begin();
  if (last_found_ == slots_.size()) return 0;
  slots_[last_found_].layout =
      header.layout;  // An equal one, which is quicker to compare next time.
  return slots_[last_found_].number;
}

TF_RARE_PATH std::uint32_t Templates::Add(const OutboundMessage& message) {
  if (++last_number_ == 0) ++last_number_;
  return Add({last_number_, message.header->layout, std::string(message.offer->channel()),
              message.ttl, message.header->checksum.has_value()})
      .number;
}

const Template& Templates::Add(Template added) {
  const std::size_t slot = added.number % kSlots;
  if (slot >= slots_.size()) slots_.resize(slot + 1);
  return slots_[slot] = std::move(added);
}

}  // namespace tensorferry::protocol
