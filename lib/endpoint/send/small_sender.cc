#include "endpoint/send/small_sender.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/hot_path.h"
#include "base/yield.h"
#include "device/geometry.h"
#include "endpoint/send/sending.h"
#include "protocol/overtaking.h"

namespace tensorferry::internal {
namespace {

constexpr std::size_t kKeptLayouts = 16;
constexpr std::size_t kMostSmallTensors = 64;

bool HasLayout(TensorList tensors, const protocol::Layout& layout) {
  if (tensors.size() != layout.size()) return false;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const protocol::Layout::Item item = layout[i];
    if (tensors[i].dtype != item.dtype || !std::ranges::equal(tensors[i].shape, item.shape) ||
        tensors[i].name != item.name) {
      return false;
    }
  }
  return true;
}

// The padding is zeroed, since it may cross the network.
void PackDense(TensorList tensors, const protocol::Layout& layout, std::byte* payload) {
  std::uint64_t end = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const protocol::Layout::Item item = layout[i];
    if (item.offset > end) std::memset(payload + end, 0, item.offset - end);
    if (item.nbytes != 0) std::memcpy(payload + item.offset, tensors[i].data, item.nbytes);
    end = item.offset + item.nbytes;
  }
}

}  // namespace

bool SmallSender::MayTake(TensorList tensors, const SendOptions& options) {
  if (tensors.size() > kMostSmallTensors || options.meta.size() > protocol::Batch::kMaxMetaBytes ||
      std::max(options.request_id.size(), options.key.size()) > protocol::kMaxNameBytes) {
    return false;
  }
  double bits = 0;  // It cannot overflow. An invalid shape is refused later.
  for (const TensorRef& tensor : tensors) {
    if (tensor.device || tensor.pages || tensor.buffer || tensor.data == nullptr) return false;
    if (!tensor.strides.empty() &&
        (tensor.strides.size() != tensor.shape.size() || !device::View::Of(tensor).IsDense())) {
      return false;
    }
    double size = tensor.dtype.bits * tensor.dtype.lanes;
    for (const std::int64_t extent : tensor.shape) size *= static_cast<double>(extent);
    bits += size;
    // It may be tied, which the layouts that are kept here would not show.
    const std::span earlier(tensors.data(), &tensor);
    if (size != 0 && std::ranges::count(earlier, tensor.data, &TensorRef::data) > 0) return false;
  }
  return bits <= 8 * protocol::kSmallMessageBytes;
}

const protocol::Layout& SmallSender::LayoutOf(TensorList tensors) {
  if (!layouts_.empty() && HasLayout(tensors, layouts_[last_used_])) return layouts_[last_used_];
  const auto known = std::ranges::find_if(
      layouts_, [&](const protocol::Layout& layout) { return HasLayout(tensors, layout); });
  if (known != layouts_.end()) return layouts_[last_used_ = known - layouts_.begin()];
  protocol::Layout layout = Describe(tensors, {}, {}, {})->layout;
  if (layouts_.size() < kKeptLayouts) layouts_.emplace_back();
  last_used_ = std::exchange(next_replaced_, (next_replaced_ + 1) % kKeptLayouts);
  return layouts_[last_used_] = std::move(layout);
}

TF_HOT_PATH std::shared_ptr<DeliveryState> SmallSender::TrySend(SendContext& context,
                                                                const Target& to,
                                                                TensorList tensors,
                                                                const SendOptions& options) {
  if (context.state.phase != Phase::kOpen || context.order.has_any_ahead()) return nullptr;
  protocol::Session* const session = context.finder.Recall(to);
  if (session == nullptr || context.requests.Cancellation(options.request_id)) return nullptr;
  const Duration ttl = context.state.Ttl(options.ttl);
  const protocol::Layout& layout = LayoutOf(tensors);
  protocol::Credit& credit = session->outbox().credit();
  const channel::Route& route = *context.channels.RouteTo(session->id());
  const auto choice = route.Choose({.size = layout.end(),
                                    .origin = protocol::Origin::kScratch,
                                    .backlog = credit.waiting_messages()});
  if (!choice) return nullptr;
  auto header = headers_.Make(options.request_id, options.key, options.meta, layout);
  const std::uint64_t cost = header->Cost();
  if (!credit.Admits(cost)) return nullptr;

  channel::ScratchOffer scratch = choice->channel->MakeScratchOffer(layout.end());
  PackDense(tensors, layout, scratch.data);
  if (route.checksum) header->checksum = Checksum(*header, {.data = scratch.data});
  const base::Time now = context.sessions.now();
  if (protocol::IsSmallPayload(layout.end())) base::NoteSmallMessage(now);

  std::shared_ptr<DeliveryState> delivery = context.deliveries.Begin(1);
  delivery->staged = true;
  delivery->transfer = {choice->path, layout.nbytes(), now};
  DeliveryState::Receiver& outcome = delivery->receivers.front();
  const auto on_outcome = [&context, &outcome](const std::optional<Error>& failure) TF_LOCKED {
    context.offerer.Count(outcome.delivery->transfer, failure);
    context.deliveries.Decide(outcome, failure);
  };
  credit.Take(cost);
  outcome.entry = context.requests.Send(*session, {.header = std::move(header),
                                                   .offer = std::move(scratch.offer),
                                                   .ttl = ttl,
                                                   .on_outcome = on_outcome});
  return delivery;
}

}  // namespace tensorferry::internal
