#include "pipeline/edge.h"

#include <fmt/core.h>

#include "base/text.h"
#include "device/geometry.h"
#include "endpoint/access.h"
#include "endpoint/service_access.h"
#include "pipeline/span.h"
#include "pipeline/spec/spec.h"

namespace tensorferry::pipeline {
namespace {

// A message of up to this cost needs no room at its receiver, so it is lost only with its peer.
// Watching it would cost more than sending it, and the next message shows its loss.
constexpr std::uint64_t kSmallMessageCost = 16 * kKiB;

}  // namespace

pb::Step StepOf(std::size_t position, std::uint32_t attempt, std::size_t edge) {
  pb::Step step;
  step.set_position(position);
  step.set_attempt(attempt);
  step.set_edge(edge);
  return step;
}

// Tied tensors each count, as they do at the sender.
std::uint64_t CostOf(const Message& message) {
  return kMessageCost + message.meta().size() +
         internal::Access::BodyOf(message).header->layout.tensor_bytes();
}

std::string NameAt(const pb::Route& route, std::uint32_t position) {
  if (std::cmp_greater_equal(position, route.stages_size())) return std::string(kClientName);
  return route.stages(static_cast<int>(position)).name();
}

pb::Envelope CreditFor(const std::string& request, std::uint32_t edge, std::uint64_t bytes) {
  pb::Envelope envelope = EnvelopeFor(request);
  envelope.mutable_credit()->set_edge(edge);
  envelope.mutable_credit()->set_bytes(bytes);
  return envelope;
}

EdgeSender::EdgeSender(Service& service, const EdgeSetup& setup, std::uint32_t edge)
    : service_(service),
      setup_(setup),
      edge_(edge),
      outlet_(leads_to_client() ? kClientWindow : kStageWindow, leads_to_client()),
      receiver_(leads_to_client() ? ToPeer(setup_.route.gateway()) : Peer()) {}

std::int64_t EdgeSender::unread() const {
  const base::MutexLock lock(mutex_);
  return outlet_.unread();
}

bool EdgeSender::keeps() const {
  const base::MutexLock lock(mutex_);
  return outlet_.keeps();
}

bool EdgeSender::is_blocked() const {
  const base::MutexLock lock(mutex_);
  return outlet_.is_blocked();
}

Duration EdgeSender::Timeout() const {
  return std::clamp<Duration>(setup_.deadline - base::Clock::now(), Duration::zero(),
                              service_.config().send_timeout);
}

std::string EdgeSender::Envelope(std::uint64_t serial, const std::string& meta, bool end) const {
  pb::Envelope envelope;
  pb::Data& data = *envelope.mutable_data();
  data.set_serial(serial);
  data.set_end(end);
  if (!meta.empty()) data.set_meta(meta);
  if (setup_.route.traced()) data.set_sent(NanosecondsSince1970());
  *data.mutable_step() = StepOf(target(), outlet_.attempt(), edge_);
  if (!leads_to_client() && serial == 0) {
    data.set_may_start(may_start_);
    *data.mutable_route() = setup_.route;
    data.mutable_route()->set_remaining_nanoseconds(
        std::max<Duration>(setup_.deadline - base::Clock::now(), Duration::zero()).count());
  }
  return envelope.SerializeAsString();
}

void EdgeSender::Send(TensorList tensors, const std::string& meta, std::function<void()> on_wait) {
  base::MutexLock lock(mutex_);
  if (outlet_.keeps()) {
    lock.unlock();
    return Send({service_.endpoint(), tensors, Timeout(), std::move(on_wait)}, meta);
  }
  const Target receiver = receiver_;
  const SendOptions options{.request_id = setup_.request,
                            .meta = Envelope(outlet_.next_serial(), meta, false),
                            .timeout = Timeout()};
  lock.unlock();
  const Delivery delivery = service_.endpoint().Send(receiver, tensors, options);
  std::uint64_t cost = kMessageCost + meta.size();
  for (const TensorRef& tensor : tensors)
    cost += ByteSize(tensor.dtype, device::View::Of(tensor).PackedShape());
  lock.lock();
  outlet_.Count(cost);
  if (cost > kSmallMessageCost || outlet_.is_blocked()) Watch(delivery);
}

void EdgeSender::Send(internal::HeldTensors tensors, const std::string& meta) {
  const std::uint64_t cost = kMessageCost + meta.size() + tensors.nbytes();
  Add({std::move(tensors), meta}, cost);
}

void EdgeSender::End() { Add({.end = true}, 0); }

void EdgeSender::Add(Item item, std::uint64_t cost) {
  const base::MutexLock lock(mutex_);
  outlet_.Add(std::move(item), cost);
  Flush();
}

void EdgeSender::Direct(const pb::Direct& direct) {
  const base::MutexLock lock(mutex_);
  if (!outlet_.Direct(direct.step().attempt())) return;
  receiver_ = ToPeer(direct.replica());
  may_start_ = direct.may_start();
  has_reported_ = std::make_shared<std::atomic<bool>>();
  Flush();
}

void EdgeSender::Flush() {
  outlet_.Flush([this](std::uint64_t serial, const Item& item) {
    mutex_.AssertHeld();
    try {
      const Delivery delivery = internal::SendWithoutGap(
          service_.endpoint(), receiver_, item.tensors.Refs(), setup_.request,
          Envelope(serial, item.meta, item.end), Timeout());
      if (outlet_.keeps() || item.end || item.tensors.nbytes() > kSmallMessageCost ||
          outlet_.is_blocked())
        Watch(delivery);
    } catch (const Cancelled&) {
      // The request has ended.
    } catch (const std::exception& error) {
      setup_.on_loss(StepOf(target(), outlet_.attempt()), Failure::Of(error));
    }
  });
}

void EdgeSender::Watch(const Delivery& delivery) const {
  delivery.OnDone([on_loss = setup_.on_loss, has_reported = has_reported_,
                   step = StepOf(target(), outlet_.attempt())](const std::optional<Error>& error) {
    if (error && error->code() != ErrorCode::kCancelled && !has_reported->exchange(true))
      on_loss(step, Failure::Of(*error));
  });
}

void EdgeSender::Grant(std::uint64_t bytes) {
  const base::MutexLock lock(mutex_);
  outlet_.Grant(bytes);
}

void EdgeSender::Drop() {
  const base::MutexLock lock(mutex_);
  outlet_.Clear();
}

std::optional<Message> EdgeReceiver::Accept(const pb::Data& data, const Message& message) {
  if (!inlet_.Accept(data.serial())) {
    throw Failure(Code::kDataLoss, fmt::format("a message from {} was lost or damaged",
                                               base::Quote(message.sender().name)));
  }
  if (data.serial() == 0) sender_ = message.sender();
  if (data.end()) return std::nullopt;
  return internal::FromStage(message, source_, data.meta());
}

}  // namespace tensorferry::pipeline
