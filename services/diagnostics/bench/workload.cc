#include "diagnostics/bench/workload.h"

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "diagnostics/common/helpers.h"

namespace tensorferry::diagnostics::bench {

std::vector<Workload> Workloads() {
  return {
      {"32 x 64 KiB", Pattern::kOneWay, 32, 64 * kKiB, 10, 1},
      {"4 x 2 MiB", Pattern::kOneWay, 4, 2 * kMiB, 4, 1},
      {"1 x 64 MiB", Pattern::kOneWay, 1, 64 * kMiB, 1, 1},
      {"128 B", Pattern::kRoundTrip, 1, 128, 1, 100},
      {"8 KiB", Pattern::kRoundTrip, 1, 8 * kKiB, 1, 100},
      {"128 B stream", Pattern::kStream, 1, 128, 1, 2000},
      {"decode step", Pattern::kStep, 1, 8 * kKiB, 4, 256},
      {"64 MiB by TCP", Pattern::kOverTcp, 1, 64 * kMiB, 1, 1},
      {"4 x 2 MiB spilt", Pattern::kAtTheCap, 4, 2 * kMiB, 4, 1},
  };
}

Workload Workload::Reply() const {
  Workload reply = *this;
  if (pattern == Pattern::kStep) reply.tensor_bytes = 128;
  return reply;
}

std::vector<Workload> TcpWorkloads(std::uint64_t bytes) {
  bytes -= bytes % 2;
  return {{base::FormatBytes(bytes) + " by TCP", Pattern::kOverTcp, 1, bytes, 1, 1},
          {base::FormatBytes(bytes) + " with keys", Pattern::kOverTls, 1, bytes, 1, 1}};
}

Payload::Payload(const Workload& workload)
    : tensors_(RandomTensors(workload.tensors,
                             {static_cast<std::int64_t>(workload.tensor_bytes / 2)},
                             workload.bytes())) {}

void Payload::Advance() {
  ++serial_;
  for (const TensorRef& tensor : tensors_) {
    const formats::Bytes bytes = formats::BytesOf(tensor);
    auto* data = const_cast<std::byte*>(bytes.data());
    std::memcpy(data, &serial_, sizeof serial_);
    std::memcpy(data + bytes.size() - sizeof serial_, &serial_, sizeof serial_);
  }
}

bool Payload::Matches(const std::vector<formats::Bytes>& received) const {
  return std::equal(tensors_.begin(), tensors_.end(), received.begin(), received.end(),
                    [](const TensorRef& sent, formats::Bytes got) {
                      return formats::TextOf(formats::BytesOf(sent)) == formats::TextOf(got);
                    });
}

}  // namespace tensorferry::diagnostics::bench
