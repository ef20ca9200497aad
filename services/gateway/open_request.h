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

// A request of the Open Inference Protocol, and its responses.
class OpenRequest {
 public:
  static constexpr int kBulkField = inference::ModelInferRequest::kRawInputContentsFieldNumber;

  explicit OpenRequest(Inference& inference) : inference_(inference) {}

  // Reads the request's id and model, so that a refusal can name them. It skips a large request,
  // since nothing has been admitted yet.
  void Identify(const RawRequest& raw);
  // Checks the request, and copies its inputs to where they are sent from.
  void LoadInputs(const RawRequest& raw);

  // The outputs of a message that the client has asked for.
  std::vector<Tensor> Select(const Message& message);
  // Call this after the last message. It throws unless every requested output has come.
  void CheckComplete() const;

  // A ModelInferResponse. `is_final` is for streams.
  RawResponse Respond(std::vector<Tensor> outputs, std::optional<bool> is_final) const;
  bool wants_final_response() const;

 private:
  Inference& inference_;
  inference::ModelInferRequest request_;
  std::map<std::string, int, std::less<>> wanted_;  // With the place of each in the request.
  std::set<std::string, std::less<>> given_;
  bool answered_ = false;
};

}  // namespace tensorferry::gateway
