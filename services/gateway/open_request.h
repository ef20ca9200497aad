#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "gateway/inference.h"
#include "inference/inference.pb.h"

namespace tensorferry::gateway {

// What a request of the Open Inference Protocol asks for, and its responses. Invalid requests throw
// InvalidArgument or Failure.
class OpenRequest {
 public:
  static constexpr int kBulkField = inference::ModelInferRequest::kRawInputContentsFieldNumber;

  // A request is worth parsing before it is admitted if it has at most this much besides its
  // tensors.
  static constexpr std::uint64_t kMostForPeek = 64 * kKiB;

  // Whether another request of its id will bring more of its input.
  static bool HasMoreInput(const inference::ModelInferRequest& request);

  // Notes the request's id and model, which even a refusal names. Returns its place in a sequence.
  std::optional<Sequences::Marks> Identify(const inference::ModelInferRequest& request);
  Inference::Description Describe(const inference::ModelInferRequest& request);
  void ChooseOutputs(const inference::ModelInferRequest& request,
                     const pipeline::PipelineSpec& pipeline);
  // Checks the inputs, and lays them out. `contents` is its raw_input_contents.
  protocol::Layout LayOut(const inference::ModelInferRequest& request,
                          const std::vector<ByteRanges>& contents);
  void Fill(const std::vector<ByteRanges>& contents, Inputs& inputs);

  // The outputs of a message that the client has asked for.
  std::vector<Tensor> Select(const Message& message);
  // Call this after the last message. It throws unless every requested output has come.
  void CheckComplete(const pipeline::PipelineSpec& pipeline) const;

  struct Response {
    inference::ModelInferResponse fields;  // All but the bytes.
    std::vector<Tensor> outputs;
    std::vector<std::string_view> contents;  // Of each of those.
  };
  Response Gather(std::vector<Tensor> outputs) const;
  // A ModelInferResponse for gRPC. `is_final` and the `stage` that emitted the outputs are for
  // streams.
  RawResponse Respond(std::vector<Tensor> outputs, std::optional<bool> is_final,
                      const std::string& stage = {}) const;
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

}  // namespace tensorferry::gateway
