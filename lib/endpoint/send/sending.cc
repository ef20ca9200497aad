#include "endpoint/send/sending.h"

#include <fmt/core.h>

#include "base/text.h"
#include "endpoint/send/send_call.h"

namespace tensorferry::internal {

std::shared_ptr<DeliveryState> TrySendSmall(SendContext& context, const Target& to,
                                            TensorList tensors, const SendOptions& options) {
  if (!SmallSender::MayTake(tensors, options)) return nullptr;
  const EventLoop::Lock lock(context.loop);
  return context.small_sender.TrySend(context, to, tensors, options);
}

std::shared_ptr<DeliveryState> Send(SendContext& context, std::span<const Target> to,
                                    TensorList tensors, const SendOptions& options,
                                    OnFailure on_failure) {
  context.state.RequirePhase();
  if (to.size() == 1) {
    if (auto sent = TrySendSmall(context, to.front(), tensors, options)) return sent;
  }
  if (options.blocking) return SendCall(context, to, tensors, options, on_failure).Run(tensors);
  auto call = std::make_shared<SendCall>(context, to, tensors, options, on_failure);
  call->HoldTensors(tensors);
  EventLoop::Lock lock(context.loop);
  SendQueue::Add(context, lock, call);
  // The queue's is then the last reference, so the caller never destroys it.
  return std::exchange(call, nullptr)->delivery();
}

std::optional<Error> Flush(SendContext& context, EventLoop::Lock& lock, base::Time deadline) {
  const std::uint64_t last = context.deliveries.last_id();
  const bool done = lock.WaitUntil(deadline, [&]() TF_LOCKED {
    if (context.deliveries.AllDoneThrough(last)) return true;
    for (const auto& [id, session] : context.sessions.all()) {
      if (session->outbox().unacknowledged() != 0) session->RequestAck();
    }
    return false;
  });
  if (done) return context.deliveries.TakeUnseen();
  std::string slow;
  for (const auto& [id, session] : context.sessions.all()) {
    if (session->outbox().unacknowledged() != 0 && slow.size() < kKiB)
      slow += (slow.empty() ? ", waiting for " : ", ") + base::Quote(session->peer().name);
  }
  return Timeout(fmt::format("{} still has {} sends under way{}",
                             base::Quote(context.state.self.name), context.deliveries.pending(),
                             slow));
}

}  // namespace tensorferry::internal
