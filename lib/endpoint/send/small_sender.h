#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "endpoint/event_loop.h"
#include "endpoint/send/deliveries.h"
#include "tensorferry/endpoint.h"

namespace tensorferry::internal {

struct SendContext;

// The short way for a send that has nothing to wait for: a few dense host tensors that travel with
// their descriptor, to one peer that is up and has credit. Once a message of the same shape has
// gone, it builds no layout and reuses that one's objects. A SendCall does every other send.
class SmallSender {
 public:
  // Whether TrySend is worth taking the lock for.
  static bool MayTake(TensorList tensors, const SendOptions& options);
  // Null, with nothing done, if the message needs a SendCall.
  std::shared_ptr<DeliveryState> TrySend(SendContext& context, const Target& to, TensorList tensors,
                                         const SendOptions& options) TF_LOCKED;

 private:
  const protocol::Layout& LayoutOf(TensorList tensors);

  std::vector<protocol::Layout> layouts_;  // The last few.
  std::size_t last_used_ = 0;
  std::size_t next_replaced_ = 0;
  protocol::HeaderRecycler headers_;
};

}  // namespace tensorferry::internal
