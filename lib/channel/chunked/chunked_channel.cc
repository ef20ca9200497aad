#include "channel/chunked/chunked_channel.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "channel/registry.h"
#include "device/run_copier.h"
#include "protocol/limits.h"
#include "protocol/session/session.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::channel {
namespace {

using protocol::kChunkBytes;

// From one peer, at most this much is on its way or waiting to be copied.
constexpr std::uint64_t kMaxBytesInFlight = 8 * kChunkBytes;
constexpr std::size_t kMaxPullsInFlight = 64;

constexpr int kPingsUntilStalled = 4;

std::string EncodeRange(std::uint64_t offset, std::uint64_t size) {
  pb::ChunkRange range;
  range.set_offset(offset);
  range.set_size(size);
  return range.SerializeAsString();
}

void CopyPastCaches(const Region& from, const Region& to) {
  // The kernel and ZeroMQ need the caches for the chunks to come.
  if (to.size == kChunkBytes) return device::RunCopier().Add(to.data, from.data, to.size);
  std::memcpy(to.data, from.data, to.size);
}

}  // namespace

ChunkedChannel::ChunkedChannel(Host& host, CopyChunk copy)
    : Channel({.name = "chunked", .fetches_any_offer = true, .fills_any_memory = true}),
      host_(host),
      copy_(std::move(copy)) {}

Reach ChunkedChannel::Connect(const Profile& peer) {
  stall_times_[peer.peer.instance] =
      kPingsUntilStalled * protocol::PingInterval(host_.self(), peer);
  return {};
}

std::optional<Path> ChunkedChannel::PathFor(const PayloadType& type) const {
  if (type.origin != Origin::kSlot || type.kind == MemoryKind::kDevice) return std::nullopt;
  return Path::kInline;
}

std::shared_ptr<Offer> ChunkedChannel::MakeOffer(PeerId /*to*/, Payload payload,
                                                 bool /*exclusive*/) {
  return std::make_shared<PlainOffer>(*this, payload);
}

OpenedOffer ChunkedChannel::Open(const ReceivedOffer& /*offer*/) { return {.path = Path::kInline}; }

void ChunkedChannel::Fetch(const ReceivedOffer& offer, Payload target) {
  // Only the Fetcher holds the target, so that it is free as soon as it is let go there.
  std::vector<Region> runs(target.begin(), target.end());
  for (Region& run : runs) run.keep = nullptr;
  pulls_[offer.id.peer].by_offer[offer.id] = {.target = Region::Join(runs)};
  AskForMore(offer.id.peer);
}

ChunkedChannel::Pull* ChunkedChannel::FindPull(const OfferId& offer) {
  const auto pulls = pulls_.find(offer.peer);
  if (pulls == pulls_.end()) return nullptr;
  const auto found = pulls->second.by_offer.find(offer);
  return found == pulls->second.by_offer.end() ? nullptr : &found->second;
}

void ChunkedChannel::Abort(const OfferId& offer) {
  Pull* pull = FindPull(offer);
  if (pull == nullptr) return;
  pull->aborted = true;
  pull->asked = pull->arrived;
  FinishIfIdle(offer, *pull);
}

void ChunkedChannel::FinishIfIdle(const OfferId& offer, const Pull& pull) {
  if (pull.copied == (pull.aborted ? pull.arrived : pull.target.size)) {
    pulls_.at(offer.peer).by_offer.erase(offer);
    host_.FinishFetch(offer, std::nullopt);
  }
  AskForMore(offer.peer);
}

void ChunkedChannel::AskForMore(PeerId peer) {
  const auto found = pulls_.find(peer);
  if (found == pulls_.end()) return;
  Pulls& pulls = found->second;
  if (pulls.by_offer.empty()) return static_cast<void>(pulls_.erase(found));

  std::uint64_t in_flight = 0;
  std::vector<std::pair<const OfferId, Pull>*> oldest;
  for (auto& entry : pulls.by_offer) {
    if (oldest.size() == kMaxPullsInFlight) break;
    oldest.push_back(&entry);
    in_flight += entry.second.asked - entry.second.copied;
  }
  const auto has_more = [](const Pull& pull) {
    return !pull.aborted && pull.asked < pull.target.size;
  };
  const auto ask = [&](const OfferId& offer, Pull& pull, std::uint64_t share) {
    while (has_more(pull) && in_flight < kMaxBytesInFlight && pull.asked - pull.copied < share) {
      const std::uint64_t size = std::min(kChunkBytes, pull.target.size - pull.asked);
      host_.SendFrame(traits().name, offer, EncodeRange(pull.asked, size), nullptr);
      pull.asked += size;
      in_flight += size;
    }
  };
  // The oldest is sure of a quarter of the window, and the smallest comes next.
  const auto size_of = [&](const auto* one) {
    return has_more(one->second) ? one->second.target.size : UINT64_MAX;
  };
  ask(oldest.front()->first, oldest.front()->second, kMaxBytesInFlight / 4);
  auto& [smallest, smallest_pull] = **std::ranges::min_element(oldest, {}, size_of);
  ask(smallest, smallest_pull, kMaxBytesInFlight);
  bool awaits_chunks = false;
  for (auto* one : oldest) {
    ask(one->first, one->second, kMaxBytesInFlight);
    awaits_chunks = awaits_chunks || one->second.asked > one->second.arrived;
  }
  const auto stall_time = stall_times_.find(peer);
  if (!awaits_chunks || stall_time == stall_times_.end()) {
    pulls.stalls_at = base::kNever;
  } else if (pulls.stalls_at == base::kNever) {
    pulls.stalls_at = host_.now() + stall_time->second;
  }
  host_.TickBy(pulls.stalls_at);
}

void ChunkedChannel::OnFrame(const OfferId& offer, std::string_view body, const Region* bytes) {
  pb::ChunkRange range;
  if (!range.ParseFromArray(body.data(), static_cast<int>(body.size())))
    return host_.OnMalformed(offer.peer, "the range of a chunk is malformed");
  if (bytes != nullptr) return ReceiveChunk(offer, range.offset(), *bytes);
  ServePull(offer, range.offset(), range.size());
}

void ChunkedChannel::ServePull(const OfferId& offer, std::uint64_t offset, std::uint64_t size) {
  const Offer* held = host_.FindOffer(offer);
  const Payload source = held != nullptr ? held->source() : Payload();
  if (source.empty()) return;
  const Region whole = Region::Join(source);
  if (size > kChunkBytes || offset > whole.size || size > whole.size - offset)
    return host_.OnMalformed(offer.peer, "it pulled bytes from outside a message");
  const Region chunk = whole.Contiguous(offset, size);
  host_.SendFrame(traits().name, offer, EncodeRange(offset, size), &chunk);
}

// Only the next chunk of a payload is taken. If another has overtaken it, we ask for both again.
void ChunkedChannel::ReceiveChunk(const OfferId& offer, std::uint64_t offset, const Region& bytes) {
  Pull* pull = FindPull(offer);
  if (pull == nullptr) return;
  if (offset > pull->arrived && pull->overtaken_at != pull->arrived)
    pull->overtaken_at = pull->asked = pull->arrived;
  if (offset != pull->arrived || bytes.size == 0 ||
      bytes.size != std::min(kChunkBytes, pull->asked - pull->arrived)) {
    return AskForMore(offer.peer);
  }
  pull->arrived += bytes.size;
  pulls_.at(offer.peer).stalls_at = base::kNever;
  const auto copy = [this, bytes, offset, target = pull->target] {
    for (std::uint64_t done = 0; done < bytes.size;) {
      const Region place = target.RunFrom(offset + done, bytes.size - done);
      copy_(bytes.Part(done, place.size), place);
      done += place.size;
    }
  };
  host_.RunInBackground("copy", copy, [this, offer, size = bytes.size] { OnCopied(offer, size); });
}

void ChunkedChannel::OnCopied(const OfferId& offer, std::uint64_t size) {
  Pull& pull = *FindPull(offer);
  pull.copied += size;
  FinishIfIdle(offer, pull);
}

void ChunkedChannel::OnReconnect(PeerId peer) {
  const auto found = pulls_.find(peer);
  if (found == pulls_.end()) return;
  for (auto& [offer, pull] : found->second.by_offer) pull.asked = pull.arrived;
  found->second.stalls_at = base::kNever;
  AskForMore(peer);
}

void ChunkedChannel::Tick() {
  for (auto& [peer, pulls] : pulls_) {
    if (host_.now() >= pulls.stalls_at) OnReconnect(peer);
    host_.TickBy(pulls.stalls_at);
  }
}

std::unique_ptr<Channel> MakeChunkedChannel(const Resources& resources) {
  return std::make_unique<ChunkedChannel>(resources.host, CopyPastCaches);
}

}  // namespace tensorferry::channel
