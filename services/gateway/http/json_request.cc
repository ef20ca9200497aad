#include "gateway/http/json_request.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "base/text.h"
#include "gateway/http/elements.h"
#include "pipeline/spec/signature.h"
#include "protocol/limits.h"
#include "tensorferry/error.h"
#include "tensorferry/strings.h"

namespace tensorferry::gateway {
namespace {

using Json = nlohmann::json;
using JsonInput = inference::ModelInferRequest::InferInputTensor;
using ParameterMap = google::protobuf::Map<std::string, inference::InferParameter>;

// What a value takes once parsed, with its list's room to grow. Each has one of these marks.
constexpr std::uint64_t kBytesForEachMark = 96;
constexpr std::string_view kMarks = ",:[{\"";

Json ParseObject(std::string_view text) try {
  Json whole = Json::parse(text);
  if (!whole.is_object()) throw InvalidArgument("the body must be a JSON object");
  return whole;
} catch (const Json::exception& error) {
  const std::string_view why = error.what();
  throw InvalidArgument(
      fmt::format("the body is not valid JSON: {}. Only binary data can hold NaN, infinities or "
                  "text that is not UTF-8",
                  why.substr(why.find(' ') + 1, 300)));
}

// Null if the key is absent or null.
const Json* Optional(const Json& object, const char* key, Json::value_t type) {
  const auto found = object.find(key);
  if (found == object.end() || found->is_null()) return nullptr;
  if (found->type() == type) return &*found;
  throw InvalidArgument(fmt::format("\"{}\" must be a JSON {}, and is a JSON {}", key,
                                    Json(type).type_name(), found->type_name()));
}

const Json& Required(const Json& object, const char* key, Json::value_t type) {
  if (const Json* const found = Optional(object, key, type)) return *found;
  throw InvalidArgument(fmt::format("\"{}\" is missing", key));
}

std::string Shown(const Json& value) {
  return value.is_primitive() ? base::Quote(value.dump())
                              : fmt::format("a JSON {}", value.type_name());
}

void ReadParameters(const Json& object, ParameterMap& out) {
  const Json* const parameters = Optional(object, "parameters", Json::value_t::object);
  if (parameters == nullptr) return;
  for (const auto& [key, value] : parameters->items()) {
    if (value.is_boolean()) {
      out[key].set_bool_param(value.get<bool>());
    } else if (value.is_number_unsigned()) {
      out[key].set_uint64_param(value.get<std::uint64_t>());
    } else if (value.is_number_integer()) {
      out[key].set_int64_param(value.get<std::int64_t>());
    } else if (value.is_number_float()) {
      out[key].set_double_param(value.get<double>());
    } else if (value.is_string()) {
      out[key].set_string_param(value.get<std::string>());
    } else {
      throw InvalidArgument(
          fmt::format("the parameter {} must be a string, a number or a bool", base::Quote(key)));
    }
  }
}

// These two take out a parameter that concerns only HTTP.
std::optional<bool> TakeFlag(ParameterMap& parameters, const std::string& key) {
  if (!parameters.contains(key)) return std::nullopt;
  if (!parameters[key].has_bool_param()) throw InvalidArgument(key + " must be a bool");
  const bool flag = parameters[key].bool_param();
  parameters.erase(key);
  return flag;
}

std::optional<std::uint64_t> TakeSize(ParameterMap& parameters, const std::string& key) {
  if (!parameters.contains(key)) return std::nullopt;
  if (!parameters[key].has_uint64_param()) throw InvalidArgument(key + " must be a whole number");
  const std::uint64_t size = parameters[key].uint64_param();
  parameters.erase(key);
  return size;
}

template <typename Element>
std::optional<Element> ElementOf(const Json& value) {
  if constexpr (std::is_same_v<Element, bool>) {
    if (value.is_boolean()) return value.get<bool>();
  } else if constexpr (std::is_floating_point_v<Element>) {
    if (value.is_number() && std::isfinite(value.get<Element>())) return value.get<Element>();
  } else if (value.is_number_unsigned()
                 ? std::in_range<Element>(value.get<std::uint64_t>())
                 : value.is_number_integer() && std::in_range<Element>(value.get<std::int64_t>())) {
    return value.get<Element>();
  }
  return std::nullopt;
}

// The data is flat, or nested as the shape says. The depth is at most the rank.
// NOLINTNEXTLINE(misc-no-recursion)
void ForEachElement(const Json& list, std::span<const std::int64_t> shape, bool is_flat,
                    const auto& take) {
  if (!is_flat && (!list.is_array() || shape.empty() || std::cmp_not_equal(list.size(), shape[0])))
    throw InvalidArgument("its data is nested otherwise than its shape");
  for (const Json& value : list)
    is_flat || shape.size() == 1 ? take(value)
                                 : ForEachElement(value, shape.subspan(1), false, take);
}

std::string BytesOf(const Json& data, const JsonInput& input) {
  const std::optional<DType> dtype = pipeline::FromInferenceName(input.datatype());
  if (!dtype)
    throw InvalidArgument(base::Quote(input.datatype()) + " is no datatype of the protocol");
  const std::span shape(input.shape().data(), input.shape().size());
  const bool is_flat = data.empty() || !data.front().is_array();
  const auto refuse = [&](const Json& value) {
    throw InvalidArgument(fmt::format("{} is no {}", Shown(value), input.datatype()));
  };
  std::string bytes;
  const auto append = [&](auto value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  };
  const auto read_numbers = [&]<typename Element>(Element) {
    ForEachElement(data, shape, is_flat, [&](const Json& value) {
      const std::optional<Element> element = ElementOf<Element>(value);
      element ? append(*element) : refuse(value);
    });
  };
  if (VisitElementType(*dtype, read_numbers)) return bytes;
  if (dtype != kStrings)
    throw InvalidArgument(input.datatype() + " goes as binary data, with binary_data_size");
  ForEachElement(data, shape, is_flat, [&](const Json& value) {
    if (!value.is_string()) refuse(value);
    const auto& text = value.get_ref<const std::string&>();
    append(static_cast<std::uint32_t>(text.size()));
    bytes += text;
  });
  return bytes;
}

void ReadShape(const Json& shape, JsonInput& input) {
  if (shape.size() > protocol::kMaxRank)
    throw InvalidArgument(fmt::format("a shape has at most {} axes", protocol::kMaxRank));
  for (const Json& extent : shape) {
    const auto number = ElementOf<std::int64_t>(extent);
    if (!number) throw InvalidArgument(fmt::format("its shape holds {}", Shown(extent)));
    input.add_shape(*number);
  }
}

void RequireFewTensors(const Json& list) {
  if (list.size() <= protocol::kMaxTensors) return;
  throw InvalidArgument(fmt::format("a request holds at most {} tensors", protocol::kMaxTensors));
}

}  // namespace

bool OutputForms::IsBinary(const std::string& name) const {
  const auto found = by_name.find(name);
  return found != by_name.end() ? found->second : binary_by_default;
}

JsonRequest::JsonRequest(grpc::ByteBuffer& body, const std::string& json_length) {
  std::ignore = body.TrySingleSlice(&body_);
  body.Clear();
  json_ = {reinterpret_cast<const char*>(body_.begin()), body_.size()};
  if (json_length.empty()) return;
  std::size_t length = 0;
  const char* const end = json_length.data() + json_length.size();
  if (const auto [rest, error] = std::from_chars(json_length.data(), end, length);
      error != std::errc() || rest != end || length > json_.size())
    throw InvalidArgument(
        fmt::format("Inference-Header-Content-Length is {}, and the body has {} bytes",
                    base::Quote(json_length), json_.size()));
  if (length == 0)
    throw InvalidArgument("the gateway takes no raw binary request: describe the input in JSON");
  binary_ = json_.substr(length);
  json_ = json_.substr(0, length);
}

std::uint64_t JsonRequest::ParsedSize() const {
  std::uint64_t marks = 0;
  for (const char mark : kMarks) marks += std::ranges::count(json_, mark);
  return 4 * json_.size() + kBytesForEachMark * marks;
}

bool JsonRequest::Flag(const char* key) const {
  if (json_.empty()) return false;
  const Json whole = ParseObject(json_);
  const Json* const flag = Optional(whole, key, Json::value_t::boolean);
  return flag != nullptr && flag->get<bool>();
}

OutputForms JsonRequest::Parse(inference::ModelInferRequest& request,
                               const std::function<void()>& on_named) {
  using Type = Json::value_t;
  const Json whole = ParseObject(json_);
  if (const Json* const id = Optional(whole, "id", Type::string))
    request.set_id(id->get<std::string>());
  ReadParameters(whole, *request.mutable_parameters());
  on_named();
  OutputForms forms{TakeFlag(*request.mutable_parameters(), "binary_data_output").value_or(false)};

  const Json& inputs = Required(whole, "inputs", Type::array);
  RequireFewTensors(inputs);
  for (const Json& entry : inputs) {
    JsonInput& input = *request.add_inputs();
    input.set_name(Required(entry, "name", Type::string).get<std::string>());
    try {
      input.set_datatype(Required(entry, "datatype", Type::string).get<std::string>());
      ReadShape(Required(entry, "shape", Type::array), input);
      ReadParameters(entry, *input.mutable_parameters());
      std::string_view bytes;
      if (const auto size = TakeSize(*input.mutable_parameters(), "binary_data_size")) {
        if (Optional(entry, "data", Type::array) != nullptr)
          throw InvalidArgument("it has both data and binary_data_size");
        if (*size > binary_.size())
          throw InvalidArgument(fmt::format("its binary_data_size is {}, and {} bytes are left",
                                            *size, binary_.size()));
        bytes = binary_.substr(0, *size);
        binary_.remove_prefix(*size);
      } else if (input.parameters().empty()) {  // Any other is refused later, by its name.
        bytes = converted_.emplace_back(BytesOf(Required(entry, "data", Type::array), input));
      }
      contents_.push_back({{bytes}, bytes.size()});
    } catch (const InvalidArgument& error) {
      throw InvalidArgument(fmt::format("input {}: {}", base::Quote(input.name()), error.what()));
    }
  }
  if (!binary_.empty())
    throw InvalidArgument(
        fmt::format("the last {} bytes of the body belong to no input", binary_.size()));

  const Json* const outputs = Optional(whole, "outputs", Type::array);
  if (outputs == nullptr) return forms;
  RequireFewTensors(*outputs);
  for (const Json& entry : *outputs) {
    auto& output = *request.add_outputs();
    output.set_name(Required(entry, "name", Type::string).get<std::string>());
    ReadParameters(entry, *output.mutable_parameters());
    if (const auto is_binary = TakeFlag(*output.mutable_parameters(), "binary_data"))
      forms.by_name[output.name()] = *is_binary;
  }
  return forms;
}

}  // namespace tensorferry::gateway
