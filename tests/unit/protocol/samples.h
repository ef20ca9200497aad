#pragma once

#include <array>
#include <cstring>
#include <memory>

#include "protocol/messages.h"

// Values with every field set. Their bytes are pinned, so they must not change.
namespace tensorferry::protocol {

inline Profile SampleProfile() {
  return {.peer = {"n", "g", "local://g/n", 0x0102030405060708},
          .inbox_max = 300,
          .paths = PathSet().With(Path::kShm).With(Path::kInline),
          .checksum = true,
          .peer_timeout = Duration(1000)};
}

inline Post SamplePost() {
  auto contents = std::make_shared<MessageHeader>(MessageHeader{"r", "k", "m", Layout(2), 9});
  contents->layout.Add("a", kBFloat16, std::array<std::int64_t, 2>{1, 2});
  contents->layout.Add("bc", kFloat4E2M1FNx2, {}, 4);
  const Payload payload = Payload::OnHeap(5);
  std::memcpy(payload.data, "bytes", payload.size);
  return {.parcel = {contents, payload}, .ttl = Duration(7), .call = 3};
}

inline Ask SampleAsk() { return {Ask::Verb::kGet, 3, 4, "k", Duration(0), {{"a", 1}}}; }

}  // namespace tensorferry::protocol
