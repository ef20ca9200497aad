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

  // Learns whom to answer, if that costs little, before the request is admitted.
  void Identify(const IncomingFrame& frame);
  // Leaves the inputs ready to be sent.
  void Stage(const IncomingFrame& frame);

  // The outputs of a message that the client has asked for.
  std::vector<Tensor> Select(const Message& message);
  // After the last. Throws Failure unless the client has had what it asked for.
  void CheckComplete() const;

  // A ModelInferResponse. `is_final` is for streams.
  OutgoingFrame Respond(std::vector<Tensor> outputs, std::optional<bool> is_final) const;
  bool wants_final_response() const;

 private:
  Inference& inference_;
  inference::ModelInferRequest request_;
  std::map<std::string, int, std::less<>> wanted_;  // With the place of each in the request.
  std::set<std::string, std::less<>> given_;
  bool answered_ = false;
};

}  // namespace tensorferry::gateway
