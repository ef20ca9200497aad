#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>

#include "gateway/inputs.h"
#include "gateway/state.h"

namespace tensorferry::gateway {

// One request, from its admission to its status, whichever call brought it. For one thread at a
// time. Destroying it counts it, and cancels what is left of it.
class Inference {
 public:
  Inference(GatewayState& gateway, Call& call);
  ~Inference();
  Inference(const Inference&) = delete;
  Inference& operator=(const Inference&) = delete;

  // Runs `steps`, which call the methods below in their order. What they throw ends the request.
  std::optional<Failure> Attempt(const std::function<void()>& steps);

  void Admit();
  // Read the call's first message and its later ones. Read returns nothing after the last.
  RawRequest ReadFirst(int bulk_field);
  std::optional<RawRequest> Read(int bulk_field);
  // Checks the size of a message that has been read.
  RawRequest Open(grpc::ByteBuffer& buffer, int bulk_field) const;
  // Parses every field but the bulk field, and charges for the memory that they may take.
  void Parse(const RawRequest& raw, google::protobuf::MessageLite& message);

  // `parameters` is a JSON object, or empty.
  void Describe(const std::string& pipeline, const std::string& id, const std::string& parameters);
  Inputs& Expect(protocol::Layout layout);
  // Call this once the first message has been destroyed.
  void EndRead() { reservation_->EndRead(); }
  void Send(const std::string& meta);

  // The next output, checked against the signature. Returns nothing after the last, and throws
  // Failure if a declared output has not come by then.
  std::optional<Message> Next();
  void Write(const RawResponse& raw) { call_.Write(raw, deadline_); }

  const pipeline::PipelineSpec& pipeline() const { return *pipeline_; }
  const pipeline::GatewaySpec& limits() const { return gateway_.spec.gateway; }

 private:
  void CheckOutput(const Tensor& tensor);

  GatewayState& gateway_;
  Call& call_;
  const base::Time started_ = base::Clock::now();
  const base::Time deadline_;
  const pipeline::PipelineSpec* pipeline_ = nullptr;
  pb::Route route_;
  Code outcome_ = Code::kOk;
  std::set<std::string, std::less<>> missing_outputs_;  // Declared, and not yet seen.
  std::optional<Admission::RequestReservation> reservation_;
  std::optional<Inputs> inputs_;
  std::optional<Dispatcher::RoutedRequest> routed_;
};

// The advice that ends an error about the size of a message.
inline constexpr std::string_view kUseChunks =
    "Use the streaming call tensorferry.gateway.v1.GatewayService/Infer (tensorferry.client in "
    "Python), which takes tensors of any size in chunks";

// Serves a call that is one request.
grpc::Status ServeOne(GatewayState& gateway, Call& call, void (*steps)(Inference&));

}  // namespace tensorferry::gateway
