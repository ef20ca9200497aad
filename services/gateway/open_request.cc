#include "gateway/open_request.h"

#include <fmt/format.h>

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "endpoint/tensors/strings.h"
#include "gateway/models.h"
#include "pipeline/spec/signature.h"

namespace tensorferry::gateway {
namespace {

using InputTensor = inference::ModelInferRequest::InferInputTensor;
using Parameters = google::protobuf::Map<std::string, inference::InferParameter>;

constexpr const char* kFinalResponseParameter = "triton_enable_empty_final_response";

constexpr const char* kMoreInputParameter = "tensorferry_more_input";

[[noreturn]] void RefuseInput(const InputTensor& input, std::string_view why) {
  throw InvalidArgument(fmt::format("input {}: {}", base::Quote(input.name()), why));
}

std::string ToJson(const Parameters& parameters) {
  auto json = nlohmann::json::object();
  for (const auto& [key, value] : parameters) {
    if (key == kFinalResponseParameter || key == kMoreInputParameter) continue;
    if (value.has_double_param() && !std::isfinite(value.double_param())) {
      throw InvalidArgument(
          fmt::format("the parameter {} is not a finite number", base::Quote(key)));
    }
    nlohmann::json& out = json[key];
    if (value.has_bool_param()) out = value.bool_param();
    if (value.has_int64_param()) out = value.int64_param();
    if (value.has_uint64_param()) out = value.uint64_param();
    if (value.has_double_param()) out = value.double_param();
    if (value.has_string_param()) out = value.string_param();
  }
  return json.dump();
}

// Every parameter of a tensor is an extension. Ignoring one would silently give other bytes than
// the client meant. Those of HTTP's binary tensors are harmless, and KServe sends them by gRPC too.
void RefuseExtensions(const std::string& name, const Parameters& parameters) {
  for (const auto& [key, value] : parameters) {
    if (key == "binary_data" || key == "binary_data_size") continue;
    const bool is_shared = parameters.contains("shared_memory_region");
    throw InvalidArgument(fmt::format("tensor {}: the gateway has no {} extension",
                                      base::Quote(name),
                                      is_shared ? "shared_memory_region" : base::Printable(key)));
  }
}

// Other names are the client's own, and only its handlers know what they mean.
void RefuseReserved(const Parameters& parameters) {
  for (const auto& [key, value] : parameters) {
    if ((key.starts_with("triton_") && key != kFinalResponseParameter) || key == "headers" ||
        (key == "binary_data_output" && !value.bool_param())) {
      throw InvalidArgument(
          fmt::format("the gateway does not honour the parameter {}", base::Quote(key)));
    }
  }
}

bool FlagOf(const Parameters& parameters, const char* key) {
  const auto found = parameters.find(key);
  if (found == parameters.end()) return false;
  if (found->second.has_bool_param()) return found->second.bool_param();
  throw InvalidArgument(fmt::format("the parameter '{}' must be a bool", key));
}

std::uint64_t NumberOf(const Parameters& parameters, const char* key) {
  const auto found = parameters.find(key);
  if (found == parameters.end()) return 0;
  const inference::InferParameter& value = found->second;
  if (value.has_uint64_param()) return value.uint64_param();
  if (value.has_int64_param() && value.int64_param() >= 0) return value.int64_param();
  throw InvalidArgument(
      fmt::format("the parameter '{}' must be a whole number of at least 0", key));
}

// Empty if the request has no sequence, which 0 and "" also mean.
std::string SequenceIdOf(const Parameters& parameters) {
  const auto found = parameters.find("sequence_id");
  if (found != parameters.end() && found->second.has_string_param()) {
    const std::string& text = found->second.string_param();
    if (text.size() > kKiB) throw InvalidArgument("a sequence_id has at most 1024 bytes");
    return text.empty() ? "" : '"' + text + '"';
  }
  const std::uint64_t number = NumberOf(parameters, "sequence_id");
  return number == 0 ? "" : std::to_string(number);
}

template <typename Element, typename Wide>
std::string Narrow(const InputTensor& input, const google::protobuf::RepeatedField<Wide>& values) {
  std::string bytes;
  bytes.reserve(values.size() * sizeof(Element));
  for (const Wide value : values) {
    if constexpr (!std::is_same_v<Element, Wide>) {
      if (!std::in_range<Element>(value))
        RefuseInput(input, fmt::format("{} is no {}", value, input.datatype()));
    }
    const auto element = static_cast<Element>(value);
    bytes.append(reinterpret_cast<const char*>(&element), sizeof element);
  }
  return bytes;
}

// What the input would be in raw_input_contents.
std::string FromContents(const InputTensor& input, DType dtype) {
  const inference::InferTensorContents& contents = input.contents();
  if (dtype == kBool) return Narrow<bool>(input, contents.bool_contents());
  if (dtype == kInt8) return Narrow<std::int8_t>(input, contents.int_contents());
  if (dtype == kInt16) return Narrow<std::int16_t>(input, contents.int_contents());
  if (dtype == kInt32) return Narrow<std::int32_t>(input, contents.int_contents());
  if (dtype == kInt64) return Narrow<std::int64_t>(input, contents.int64_contents());
  if (dtype == kUInt8) return Narrow<std::uint8_t>(input, contents.uint_contents());
  if (dtype == kUInt16) return Narrow<std::uint16_t>(input, contents.uint_contents());
  if (dtype == kUInt32) return Narrow<std::uint32_t>(input, contents.uint_contents());
  if (dtype == kUInt64) return Narrow<std::uint64_t>(input, contents.uint64_contents());
  if (dtype == kFloat32) return Narrow<float>(input, contents.fp32_contents());
  if (dtype == kFloat64) return Narrow<double>(input, contents.fp64_contents());
  if (dtype != kStrings && contents.ByteSizeLong() > 0)
    RefuseInput(input, input.datatype() + " goes in raw_input_contents");
  std::string bytes;
  for (const std::string& value : contents.bytes_contents()) {
    const auto size = static_cast<std::uint32_t>(value.size());
    bytes.append(reinterpret_cast<const char*>(&size), sizeof size).append(value);
  }
  return bytes;
}

// Adds an input to the layout. Returns those of its bytes that are not in `raw`, and come first.
std::string Place(const InputTensor& input, const ByteRanges* raw, protocol::Layout& layout) {
  RefuseExtensions(input.name(), input.parameters());
  const std::optional<DType> dtype = pipeline::FromInferenceName(input.datatype());
  if (!dtype) RefuseInput(input, base::Quote(input.datatype()) + " is no datatype of the protocol");
  if (raw != nullptr && input.contents().ByteSizeLong() > 0)
    RefuseInput(input, "it has contents, and the request has raw_input_contents");
  const std::vector<std::int64_t> shape(input.shape().begin(), input.shape().end());
  std::string bytes = dtype == kStrings ? internal::StringsHeader(shape) : "";
  if (raw == nullptr) bytes += FromContents(input, *dtype);
  const std::uint64_t size = bytes.size() + (raw != nullptr ? raw->size : 0);
  layout.Add(input.name(), *dtype,
             dtype == kStrings ? std::vector{static_cast<std::int64_t>(size)} : shape);
  if (const std::uint64_t needed = layout[layout.size() - 1].nbytes; needed != size) {
    RefuseInput(input, fmt::format("{}[{}] has {} bytes, and {} came", input.datatype(),
                                   fmt::join(shape, ", "), needed, size));
  }
  return bytes;
}

}  // namespace

bool OpenRequest::HasMoreInput(const inference::ModelInferRequest& request) {
  return FlagOf(request.parameters(), kMoreInputParameter);
}

std::optional<Sequences::Marks> OpenRequest::Identify(const inference::ModelInferRequest& request) {
  constexpr std::size_t kLongestEcho = 4 * kKiB;
  if (request.model_name().size() <= kLongestEcho) model_ = request.model_name();
  if (request.id().size() <= kLongestEcho) id_ = request.id();
  const Parameters& parameters = request.parameters();
  Sequences::Marks marks{model_, SequenceIdOf(parameters), FlagOf(parameters, "sequence_start"),
                         FlagOf(parameters, "sequence_end")};
  if (!marks.id.empty()) return marks;
  if (marks.starts || marks.ends)
    throw InvalidArgument("sequence_start and sequence_end need a sequence_id");
  return std::nullopt;
}

Inference::Description OpenRequest::Describe(const inference::ModelInferRequest& request) {
  const Parameters& parameters = request.parameters();
  RefuseReserved(parameters);
  wants_final_response_ = FlagOf(parameters, kFinalResponseParameter);
  Inference::Description description{.pipeline = request.model_name(),
                                     .id = request.id(),
                                     .parameters = ToJson(parameters),
                                     .priority = NumberOf(parameters, "priority"),
                                     .streams_input = HasMoreInput(request)};
  constexpr std::uint64_t kLongestMicroseconds = Duration::max() / std::chrono::microseconds(1);
  if (const std::uint64_t timeout = NumberOf(parameters, "timeout"); timeout != 0)
    description.timeout = std::chrono::microseconds(std::min(timeout, kLongestMicroseconds));
  return description;
}

void OpenRequest::ChooseOutputs(const inference::ModelInferRequest& request,
                                const pipeline::PipelineSpec& pipeline) {
  CheckModelVersion(request.model_version());
  const std::vector<pipeline::TensorSpec>& declared = pipeline.outputs.tensors;
  for (const auto& output : request.outputs()) {
    RefuseExtensions(output.name(), output.parameters());
    if (!declared.empty() &&
        std::ranges::count(declared, output.name(), &pipeline::TensorSpec::name) == 0) {
      throw InvalidArgument(
          fmt::format("the pipeline has no output {}", base::Quote(output.name())));
    }
    wanted_.emplace(output.name(), wanted_.size());
  }
}

protocol::Layout OpenRequest::LayOut(const inference::ModelInferRequest& request,
                                     const std::vector<ByteRanges>& contents) {
  if (!contents.empty() && std::ssize(contents) != request.inputs_size()) {
    throw InvalidArgument(fmt::format("there are {} inputs and {} raw_input_contents",
                                      request.inputs_size(), contents.size()));
  }
  protocol::Layout layout(request.inputs_size());
  heads_.clear();
  for (const InputTensor& input : request.inputs())
    heads_.push_back(Place(input, contents.empty() ? nullptr : &contents[heads_.size()], layout));
  return layout;
}

void OpenRequest::Fill(const std::vector<ByteRanges>& contents, Inputs& inputs) {
  const std::vector<std::string> heads = std::exchange(heads_, {});
  for (std::size_t i = 0; i < heads.size(); ++i) {
    inputs.Append(heads[i]);
    if (contents.empty()) continue;
    for (const std::string_view part : contents[i].parts) inputs.Append(part);
  }
}

std::vector<Tensor> OpenRequest::Select(const Message& message) {
  answered_ = true;
  std::vector<Tensor> tensors = message.tensors();
  if (wanted_.empty()) return tensors;
  std::erase_if(tensors, [&](const Tensor& tensor) { return !wanted_.contains(tensor.name()); });
  for (const Tensor& tensor : tensors) given_.emplace(tensor.name());
  return tensors;
}

void OpenRequest::CheckComplete(const pipeline::PipelineSpec& pipeline) const {
  const std::string stage = pipeline.DescribeReplying();
  if (!answered_) throw Failure(Code::kInternal, fmt::format("{} ended without any output", stage));
  for (const auto& [name, place] : wanted_) {
    if (!given_.contains(name))
      throw InvalidArgument(
          fmt::format("{} ended without the requested output {}", stage, base::Quote(name)));
  }
}

OpenRequest::Response OpenRequest::Gather(std::vector<Tensor> outputs) const {
  if (!wanted_.empty())
    std::ranges::sort(outputs, {},
                      [&](const Tensor& tensor) { return wanted_.find(tensor.name())->second; });
  Response response{.outputs = std::move(outputs)};
  response.fields.set_model_name(model_);
  response.fields.set_model_version(kModelVersion);
  response.fields.set_id(id_);
  for (const Tensor& tensor : response.outputs) {
    const std::string name(tensor.name());
    const std::string_view datatype = pipeline::InferenceName(tensor.dtype());
    if (datatype.empty() || base::Printable(name) != name) {
      throw Failure(Code::kFailedPrecondition,
                    fmt::format("this protocol cannot carry the {} output {}. {}",
                                ToString(tensor.dtype()), base::Quote(name), kUseChunks));
    }
    std::string_view& bytes =
        response.contents.emplace_back(static_cast<const char*>(tensor.data()), tensor.nbytes());
    const std::vector<std::int64_t> shape = OuterShape(name, tensor.dtype(), tensor.shape(), bytes);
    auto& output = *response.fields.add_outputs();
    output.set_name(name);
    output.set_datatype(std::string(datatype));
    output.mutable_shape()->Add(shape.begin(), shape.end());
  }
  return response;
}

RawResponse OpenRequest::Respond(std::vector<Tensor> outputs, std::optional<bool> is_final,
                                 const std::string& stage) const {
  Response response = Gather(std::move(outputs));
  Parameters& parameters = *response.fields.mutable_parameters();
  if (is_final) parameters["triton_final_response"].set_bool_param(*is_final);
  if (!stage.empty()) parameters["tensorferry_stage"].set_string_param(stage);
  RawResponse raw(response.fields);
  for (std::size_t i = 0; i < response.outputs.size(); ++i) {
    RawResponse one;
    one.Append(response.outputs[i], std::as_bytes(std::span(response.contents[i])));
    raw.AppendField(inference::ModelInferResponse::kRawOutputContentsFieldNumber, std::move(one));
  }
  // Leave room for the wrapper that a stream's responses have.
  if (raw.size() > std::numeric_limits<int>::max() - kKiB) {
    throw Failure(Code::kResourceExhausted,
                  fmt::format("outputs of {} do not fit a protobuf message. {}",
                              base::FormatBytes(raw.size()), kUseChunks));
  }
  return raw;
}

}  // namespace tensorferry::gateway
