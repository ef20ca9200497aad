#include "gateway/open_inference.h"

#include <fmt/core.h>

#include "base/text.h"

namespace tensorferry::gateway {

void OpenInference::Load(grpc::ByteBuffer& buffer, Part part, bool is_admitted, const Step& then) {
  message_.Swap(&buffer);
  const auto fill = [this] {
    request_.Fill(*contents_, inputs());
    contents_.reset();
  };
  const auto submit = [this, part, then] {
    contents_.reset();
    EndParse();
    if (part.is_last) then();
    Submit({}, part.is_last ? nullptr : then);
  };
  Work(
      message_.Length(), [this, part, is_admitted] { ParseRequest(part, is_admitted); },
      [this, fill, submit] { expects_bytes() ? Allocate(fill, submit) : submit(); });
}

void OpenInference::Identify(const inference::ModelInferRequest& request) {
  if (auto marks = request_.Identify(request)) JoinSequence(std::move(*marks));
}

OpenInference::Contents OpenInference::Decode(grpc::ByteBuffer& message,
                                              inference::ModelInferRequest& request,
                                              bool is_admitted) {
  const auto raw = std::make_shared<RawRequest>(Open(message, OpenRequest::kBulkField));
  if (!is_admitted) {
    // A refusal should name its request and fail its sequence.
    if (raw->rest_size() <= OpenRequest::kMostForPeek) raw->ParseRest(request);
    Identify(request);
    Admit();
  }
  Parse(*raw, request);
  return {raw, &raw->bulk()};
}

void OpenInference::ParseRequest(Part part, bool is_admitted) {
  inference::ModelInferRequest request;
  contents_ = Decode(message_, request, is_admitted);
  if (part.is_first) Identify(request);
  if (OpenRequest::HasMoreInput(request) && part.is_last)
    throw InvalidArgument("tensorferry_more_input needs ModelStreamInfer");
  if (part.is_first) {
    Describe(request_.Describe(request));
    request_.ChooseOutputs(request, pipeline());
  }
  // One of several parts that has no inputs only begins or ends the request.
  if ((part.is_first && part.is_last) || request.inputs_size() > 0 || !contents_->empty())
    Expect(request_.LayOut(request, *contents_));
}

void UnaryInference::Begin() {
  Admit();
  ReadRequest();
}

void UnaryInference::ReadRequest() {
  ReadFirst([this](grpc::ByteBuffer& buffer) { Load(buffer, {}, true, [this] { EndRead(); }); });
}

void UnaryInference::OnOutput(const Message& message) {
  for (const Tensor& tensor : request().Select(message)) {
    if (!names_.insert(outputs_.emplace_back(tensor).name()).second ||
        names_.size() > protocol::kMaxTensors) {
      throw Failure(
          Code::kFailedPrecondition,
          fmt::format(
              "the pipeline streams {}, and ModelInfer has one response. Use ModelStreamInfer",
              base::Quote(tensor.name())));
    }
  }
}

void UnaryInference::OnLastOutput() {
  request().CheckComplete(pipeline());
  Respond(std::move(outputs_));
}

void UnaryInference::Respond(std::vector<Tensor> outputs) {
  call().Write(request().Respond(std::move(outputs), std::nullopt));
  End(std::nullopt);
}

}  // namespace tensorferry::gateway
