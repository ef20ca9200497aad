#include "pipeline/edge.h"

#include <fmt/core.h>

#include <map>

#include "base/interrupt.h"
#include "base/text.h"
#include "device/geometry.h"
#include "endpoint/service_access.h"

namespace tensorferry::pipeline {

std::uint64_t EdgeSender::Send(TensorList tensors, const std::string& meta) {
  pb::Data data;
  data.set_meta(meta);
  SendData(std::move(data), tensors);
  std::uint64_t cost = kMessageCost + meta.size();
  for (const TensorRef& tensor : tensors)
    cost += ByteSize(tensor.dtype, device::View::Of(tensor).PackedShape());
  return cost;
}

void EdgeSender::End() {
  pb::Data data;
  data.set_end(true);
  SendData(std::move(data), {});
}

void EdgeSender::SendData(pb::Data data, TensorList tensors) {
  data.set_serial(serial_);
  data.set_position(setup_.position);
  *data.mutable_gateway() = setup_.gateway;
  pb::Envelope envelope = EnvelopeFor(setup_.request);
  *envelope.mutable_data() = std::move(data);
  const Config& config = service_.config();
  if (receiver_) return SendTo(*receiver_, envelope, tensors, config.send_timeout);
  if (std::cmp_equal(setup_.position, setup_.route.hops_size())) {
    return SendTo(setup_.gateway, envelope, tensors, config.send_timeout);
  }

  *envelope.mutable_data()->mutable_route() = setup_.route;
  std::multimap<Service::Reach, const pb::Party*> candidates;
  for (const pb::Party& party : setup_.route.hops(static_cast<int>(setup_.position)).replicas()) {
    candidates.emplace(service_.ReachOf(party.instance()), &party);
  }
  std::size_t left = candidates.size();
  for (const auto& [reach, party] : candidates) {
    const Duration timeout =
        --left == 0 ? config.send_timeout : std::min(config.send_timeout, config.peer_timeout);
    try {
      return SendTo(*party, envelope, tensors,
                    reach == Service::Reach::kLost ? Duration::zero() : timeout);
    } catch (const Error& error) {
      // A send that throws has sent nothing, so the next replica can have the request.
      if (error.code() != ErrorCode::kPeerLost && error.code() != ErrorCode::kTimeout) throw;
      if (base::Clock::now() >= setup_.deadline || base::Interrupt::Raised()) throw;
      service_.NoteUnanswered(party->instance());
      if (left == 0) throw;
    }
  }
  throw Corrupt("the route names no replica for the next stage");
}

void EdgeSender::SendTo(const pb::Party& party, pb::Envelope& envelope, TensorList tensors,
                        Duration timeout) {
  const Duration remaining = std::max(setup_.deadline - base::Clock::now(), Duration::zero());
  if (envelope.data().has_route())
    envelope.mutable_data()->mutable_route()->set_remaining_nanoseconds(remaining.count());
  const Delivery delivery = service_.endpoint().Send(ToPeer(party), tensors,
                                                     {.request_id = setup_.request,
                                                      .meta = envelope.SerializeAsString(),
                                                      .timeout = std::min(timeout, remaining)});
  ++serial_;
  if (!receiver_) receiver_ = party;
  delivery.OnDone([on_loss = setup_.on_loss](const std::optional<Error>& error) {
    if (error && error->code() != ErrorCode::kCancelled) on_loss(Failure::Of(*error));
  });
}

std::optional<Message> EdgeReceiver::Accept(const pb::Data& data, const Message& message) {
  if (data.serial() != serial_++) {
    throw Failure(Code::kDataLoss, fmt::format("a message from {} was lost or damaged",
                                               base::Quote(message.sender().name)));
  }
  if (data.serial() == 0) sender_ = message.sender();
  if (data.end()) return std::nullopt;
  return internal::WithMeta(message, data.meta());
}

std::optional<pb::Envelope> EdgeReceiver::Take(const std::string& request, const Message& message) {
  taken_ += kMessageCost + message.meta().size() + message.nbytes();
  if (taken_ < kEdgeCreditBytes / 2) return std::nullopt;
  pb::Envelope envelope = EnvelopeFor(request);
  envelope.mutable_credit()->set_bytes(std::exchange(taken_, 0));
  return envelope;
}

}  // namespace tensorferry::pipeline
