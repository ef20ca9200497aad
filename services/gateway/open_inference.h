#pragma once

#include <memory>
#include <set>
#include <string_view>
#include <vector>

#include "gateway/open_request.h"

namespace tensorferry::gateway {

// A request of the Open Inference Protocol, whichever call has brought it.
class OpenInference : public Inference {
 public:
  using Inference::Inference;

 protected:
  // What a ModelInferRequest is to its request, whose input may come in several.
  struct Part {
    bool is_first = true;
    bool is_last = true;
  };
  // The bytes of the inputs. It keeps the memory in which they lie.
  using Contents = std::shared_ptr<const std::vector<ByteRanges>>;

  // Takes over the message, and sends its inputs into the pipeline. `then` runs once it has been
  // destroyed, and there is room for another. The request is admitted here unless it `is_admitted`.
  void Load(grpc::ByteBuffer& buffer, Part part, bool is_admitted, const Step& then);
  // Takes over the message, and parses all but the bytes into `request`. This one is for gRPC.
  virtual Contents Decode(grpc::ByteBuffer& message, inference::ModelInferRequest& request,
                          bool is_admitted);
  OpenRequest& request() { return request_; }

 private:
  void Identify(const inference::ModelInferRequest& request);
  void ParseRequest(Part part, bool is_admitted);

  OpenRequest request_;
  grpc::ByteBuffer message_;
  Contents contents_;
};

// ModelInfer. Its one response has the outputs of every message.
class UnaryInference : public OpenInference {
 public:
  using OpenInference::OpenInference;

 protected:
  void ReadRequest();
  // Writes the response, and ends the request.
  virtual void Respond(std::vector<Tensor> outputs);

 private:
  void Begin() override;
  void OnOutput(const Message& message) override;
  void OnLastOutput() override;

  std::vector<Tensor> outputs_;
  std::set<std::string_view> names_;
};

}  // namespace tensorferry::gateway
