#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "gateway/inference.h"
#include "inference/inference.pb.h"

namespace tensorferry::gateway {

// A pipeline is a model of one version.
inline constexpr const char* kModelVersion = "1";
// Throws Failure unless it is that one, or empty.
void CheckModelVersion(const std::string& version);

// What a request of the Open Inference Protocol asks for, and its responses. Invalid requests throw
// InvalidArgument or Failure.
class OpenRequest {
 public:
  static constexpr int kBulkField = inference::ModelInferRequest::kRawInputContentsFieldNumber;

  // Notes the request's id and model, which even a refusal names. Returns its place in a sequence.
  std::optional<Sequences::Marks> Identify(const inference::ModelInferRequest& request);
  Inference::Description Describe(const inference::ModelInferRequest& request);
  // Checks the tensors, and lays the inputs out. `contents` is its raw_input_contents.
  protocol::Layout LayOut(const inference::ModelInferRequest& request,
                          const std::vector<ByteRanges>& contents,
                          const pipeline::PipelineSpec& pipeline);
  void Fill(const std::vector<ByteRanges>& contents, Inputs& inputs);

  // The outputs of a message that the client has asked for.
  std::vector<Tensor> Select(const Message& message);
  // Call this after the last message. It throws unless every requested output has come.
  void CheckComplete(const pipeline::PipelineSpec& pipeline) const;

  // A ModelInferResponse. `is_final` is for streams.
  RawResponse Respond(std::vector<Tensor> outputs, std::optional<bool> is_final) const;
  bool wants_final_response() const { return wants_final_response_; }

 private:
  std::string model_;
  std::string id_;
  bool wants_final_response_ = false;
  std::vector<std::string> heads_;  // Of each input, the bytes that are not in the raw contents.
  std::map<std::string, int, std::less<>> wanted_;  // With the place of each in the request.
  std::set<std::string, std::less<>> given_;
  bool answered_ = false;
};

// A request of that protocol, whichever of its two calls has brought it.
class OpenInference : public Inference {
 public:
  using Inference::Inference;

 protected:
  // Takes over the request's message, and sends it into its pipeline. `then` runs once the message
  // has been destroyed. The request is admitted here unless it `is_admitted`.
  void Load(grpc::ByteBuffer& buffer, bool is_admitted, const Step& then);
  OpenRequest& request() { return request_; }

 private:
  void ReadRequest(bool is_admitted);

  OpenRequest request_;
  grpc::ByteBuffer message_;
  std::optional<RawRequest> raw_;
};

}  // namespace tensorferry::gateway
