#pragma once

#include <array>
#include <memory>

#include "protocol/messages.h"
#include "support/text_offer.h"

// Values with every field set. Their bytes are pinned, so they must not change.
namespace tensorferry::protocol {

inline Profile SampleProfile() {
  return {.peer = {"n", "g", "local://g/n", 0x0102030405060708},
          .inbox_max = 300,
          .paths = PathSet().With(Path::kShm).With(Path::kInline),
          .checksum = true,
          .peer_timeout = Duration(1000),
          .channels = {{"c", "ad"}}};
}

inline OutboundMessage SampleMessage() {
  auto header = std::make_shared<MessageHeader>(MessageHeader{"r", "k", "m", Layout(2), 9});
  header->layout.Add("a", kBFloat16, std::array<std::int64_t, 2>{1, 2});
  header->layout.Add("bc", kFloat4E2M1FNx2, {}, 4);
  return {.header = header,
          .offer = std::make_shared<testing::TextOffer>("c", "bytes"),
          .ttl = Duration(7),
          .call = 3,
          .commits = 2};
}

inline TicketRequest SampleRequest() {
  return {TicketRequest::Verb::kGet, 3, 4, "k", Duration(0), {{"a", 1}}};
}

}  // namespace tensorferry::protocol
