#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>

#include "gateway/core.h"
#include "gateway/inputs.h"

namespace tensorferry::gateway {

// One request, from its admission to its status, whichever call brought it. For one thread at a
// time. Destroying it counts it, and cancels what is left of it.
class Inference {
 public:
  Inference(Core& core, Call& call);
  ~Inference();
  Inference(const Inference&) = delete;
  Inference& operator=(const Inference&) = delete;

  // Runs `steps`, which call the methods below in their order. What they throw ends the request.
  std::optional<Failure> Attempt(const std::function<void()>& steps);

  void Admit();
  // The call's first message, and each later one. Nothing once the client has closed its side.
  IncomingFrame ReadFirst(int bulk_field);
  std::optional<IncomingFrame> Read(int bulk_field);
  // Checks the size of a message that has been read.
  IncomingFrame Open(grpc::ByteBuffer& buffer, int bulk_field) const;
  // Parses what is not bulk, and charges for what that may take.
  void Parse(const IncomingFrame& frame, google::protobuf::MessageLite& message);

  // `parameters` is a JSON object, or empty.
  void Describe(const std::string& pipeline, const std::string& id, const std::string& parameters);
  Inputs& Expect(protocol::Layout layout);
  // Once the first message has been destroyed.
  void EndRead() { pass_->EndRead(); }
  void Send(const std::string& meta);

  // The next output, which fits the signature. Nothing once all that it declares have come.
  std::optional<Message> Next();
  void Write(const OutgoingFrame& frame) { call_.Write(frame, deadline_); }

  const pipeline::PipelineSpec& pipeline() const { return *pipeline_; }
  const pipeline::GatewaySpec& limits() const { return core_.spec.gateway; }

 private:
  void CheckOutput(const Tensor& tensor);

  Core& core_;
  Call& call_;
  const base::Time started_ = base::Clock::now();
  const base::Time deadline_;
  const pipeline::PipelineSpec* pipeline_ = nullptr;
  pb::Route about_;
  Code outcome_ = Code::kOk;
  std::set<std::string, std::less<>> unseen_;  // Outputs that must yet come.
  std::optional<Admission::Pass> pass_;
  std::optional<Inputs> inputs_;
  std::optional<Dispatcher::Exchange> exchange_;
};

// What an error about the size of a message ends with.
inline constexpr std::string_view kUseChunks =
    "Use the streaming call tensorferry.gateway.v1.GatewayService/Infer (tensorferry.client in "
    "Python), which takes tensors of any size in chunks";

// Serves a call that is one request.
grpc::Status ServeOne(Core& core, grpc::ServerContext& context, RawStream& stream,
                      void (*steps)(Inference&));

}  // namespace tensorferry::gateway
