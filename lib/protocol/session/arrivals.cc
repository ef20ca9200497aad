#include "protocol/session/arrivals.h"

#include <algorithm>
#include <utility>

#include "protocol/limits.h"

namespace tensorferry::protocol {
namespace {

constexpr std::uint64_t kWindowBytes = 8 * kChunkBytes;
constexpr std::size_t kWindowMessages = 64;

}  // namespace

void Arrivals::Add(InboundMessage letter, bool pull) {
  InboundMessage& added = letters_.emplace_back(std::move(letter));
  if (pull)
    landings_[added.seq] = {.letter = &added, .loan = std::exchange(added.parcel.payload, {}).keep};
}

std::optional<InboundMessage> Arrivals::Pop() {
  if (letters_.empty() || IsPulling(letters_.front().seq)) return std::nullopt;
  InboundMessage letter = std::move(letters_.front());
  letters_.pop_front();
  return letter;
}

std::optional<std::uint64_t> Arrivals::front() const {
  if (letters_.empty()) return std::nullopt;
  return letters_.front().seq;
}

void Arrivals::SetRoom(std::uint64_t seq, Payload room) {
  const auto found = landings_.find(seq);
  if (found != landings_.end()) found->second.letter->parcel.payload = std::move(room);
}

std::vector<Arrivals::Range> Arrivals::NextPulls() {
  std::vector<Range> pulls;
  std::uint64_t in_flight = 0;
  std::size_t messages = 0;
  for (auto& [seq, landing] : landings_) {
    const std::uint64_t size = landing.letter->parcel.payload.size;
    if (size == 0 || ++messages > kWindowMessages) break;  // No room yet.
    in_flight += landing.asked - landing.copied;
    while (landing.asked < size) {
      if (in_flight >= kWindowBytes) return pulls;
      const std::uint64_t part = std::min(kChunkBytes, size - landing.asked);
      pulls.push_back({seq, landing.asked, part});
      landing.asked += part;
      in_flight += part;
    }
  }
  return pulls;
}

bool Arrivals::awaiting_chunks() const {
  for (const auto& [seq, landing] : landings_) {
    if (landing.asked > landing.arrived) return true;
    if (landing.asked == 0) break;
  }
  return false;
}

void Arrivals::RestartPulls() {
  for (auto& [seq, landing] : landings_) landing.asked = landing.arrived;
}

std::optional<Payload> Arrivals::Accept(Range chunk) {
  const auto found = landings_.find(chunk.seq);
  if (found == landings_.end()) return std::nullopt;
  Landing& landing = found->second;
  if (chunk.offset > landing.arrived && landing.overtaken_at != landing.arrived) {
    landing.overtaken_at = landing.asked = landing.arrived;
  }
  if (chunk.offset != landing.arrived || chunk.size == 0 ||
      chunk.size != std::min(kChunkBytes, landing.asked - landing.arrived)) {
    return std::nullopt;
  }
  landing.arrived += chunk.size;
  return landing.letter->parcel.payload.Part(chunk.offset, chunk.size);
}

void Arrivals::Copied(std::uint64_t seq, std::uint64_t size) {
  const auto found = landings_.find(seq);
  if (found == landings_.end()) return;
  found->second.copied += size;
  if (found->second.copied == found->second.letter->parcel.payload.size) landings_.erase(found);
}

void Arrivals::Abort(const std::function<std::optional<Error>(const InboundMessage&)>& reason) {
  for (auto it = landings_.begin(); it != landings_.end();) {
    const auto& [seq, landing] = *it++;
    if (const auto error = reason(*landing.letter)) Abort(seq, *error);
  }
}

void Arrivals::Abort(std::uint64_t seq, const Error& error) {
  if (auto landing = landings_.extract(seq)) landing.mapped().letter->BecomeGap(error);
}

}  // namespace tensorferry::protocol
