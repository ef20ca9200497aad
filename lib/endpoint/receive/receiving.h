#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "endpoint/peers/destination.h"
#include "endpoint/receive/message_wait.h"
#include "tensorferry/endpoint.h"

namespace tensorferry::internal {

// One receive.
class RecvWait final : public MessageWait {
 public:
  // `options` must outlive it. `endless`: its caller will wait with no timeout.
  RecvWait(ReceiveContext& context, const RecvOptions& options, bool endless);

 private:
  std::optional<protocol::InboundMessage> Take() override TF_LOCKED;
  void Return(protocol::InboundMessage message) override TF_LOCKED;
  Error ExplainTimeout() override TF_LOCKED;

  void RequireSender(const Destination& sender, std::uint64_t since) TF_LOCKED;
  void RequireSendersOfRequest(std::string_view request_id, std::uint64_t since) TF_LOCKED;

  const RecvOptions& options_;
  const bool endless_;
  std::optional<Destination> sender_;
  protocol::Filter filter_;
  std::optional<std::uint64_t> since_;  // The peer table's clock at the first look.
  // Who has sent messages of the request. The request table forgets that after `ttl`, and a wait
  // may be longer.
  std::vector<protocol::PeerId> request_senders_;
};

}  // namespace tensorferry::internal
