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
  RecvWait(Engine& engine, const RecvOptions& options, bool endless);

 private:
  std::optional<protocol::InboundMessage> Take() override;
  void Return(protocol::InboundMessage letter) override;
  Error ExplainTimeout() override;

  void RequireSender(const Destination& sender, std::uint64_t since);
  void RequireSendersOfRequest(std::string_view request_id, std::uint64_t since);

  const RecvOptions& options_;
  const bool endless_;
  std::optional<Destination> sender_;
  protocol::Filter filter_;
  std::optional<std::uint64_t> since_;  // The directory's clock at the first look.
  // Who has sent messages of the request. The node forgets that after `ttl`, and a wait may be
  // longer.
  std::vector<protocol::PeerId> request_senders_;
};

}  // namespace tensorferry::internal
