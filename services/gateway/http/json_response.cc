#include "gateway/http/json_response.h"

#include <fmt/format.h>
#include <google/protobuf/descriptor.h>

#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "endpoint/tensors/strings.h"
#include "gateway/http/elements.h"

namespace tensorferry::gateway {
namespace {

using google::protobuf::FieldDescriptor;

// As in "false," for one byte, or in the escape of a control character.
constexpr std::uint64_t kMostCharactersForAByte = 6;

// `index` is for a repeated field. None of the messages holds its own type.
// NOLINTNEXTLINE(misc-no-recursion)
nlohmann::json FieldToJson(const google::protobuf::Message& message, const FieldDescriptor* field,
                           int index) {
  const auto& all = *message.GetReflection();
  const bool is_list = field->is_repeated();
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return ToJson(is_list ? all.GetRepeatedMessage(message, field, index)
                            : all.GetMessage(message, field));
    case FieldDescriptor::CPPTYPE_STRING:
      return is_list ? all.GetRepeatedString(message, field, index) : all.GetString(message, field);
    case FieldDescriptor::CPPTYPE_INT64:
      return is_list ? all.GetRepeatedInt64(message, field, index) : all.GetInt64(message, field);
    case FieldDescriptor::CPPTYPE_UINT64:
      return all.GetUInt64(message, field);
    case FieldDescriptor::CPPTYPE_INT32:
      return all.GetInt32(message, field);
    case FieldDescriptor::CPPTYPE_ENUM:
      return std::string(all.GetEnum(message, field)->name());
    default:
      return all.GetBool(message, field);
  }
}

[[noreturn]] void RefuseAsJson(const std::string& name, std::string_view what) {
  throw Failure(
      Code::kFailedPrecondition,
      fmt::format("JSON cannot hold the output {}, which is {}. Ask for it with binary_data",
                  base::Quote(name), what));
}

// NaN and the infinities are written as Triton does. A float always looks like one, so that -0.0
// keeps its sign.
template <typename Element>
void AppendElement(const char* bytes, std::string& out) {
  std::conditional_t<std::is_same_v<Element, bool>, std::uint8_t, Element> value{};
  std::memcpy(&value, bytes, sizeof value);
  if constexpr (std::is_floating_point_v<Element>) {
    if (!std::isfinite(value))
      return static_cast<void>(out +=
                               std::isnan(value) ? "NaN" : (value < 0 ? "-Infinity" : "Infinity"));
  }
  const std::size_t start = out.size();
  fmt::format_to(std::back_inserter(out), "{}", static_cast<Element>(value));
  if (std::is_floating_point_v<Element> && out.find_first_of(".e", start) == std::string::npos)
    out += ".0";
}

// Each is followed by a comma.
void AppendElements(const inference::ModelInferResponse::InferOutputTensor& output, DType dtype,
                    std::string_view bytes, std::string& out) {
  const auto append_numbers = [&]<typename Element>(Element) {
    for (std::size_t at = 0; at < bytes.size(); at += sizeof(Element)) {
      AppendElement<Element>(&bytes[at], out);
      out += ',';
    }
  };
  if (VisitElementType(dtype, append_numbers)) return;
  if (dtype != kStrings) RefuseAsJson(output.name(), output.datatype());
  std::vector<std::string_view> texts;
  internal::ReadStrings(output.name(), std::span(output.shape().data(), output.shape().size()),
                        bytes, &texts);
  try {
    for (const std::string_view text : texts)
      out.append(nlohmann::json(text).dump()).push_back(',');
  } catch (const nlohmann::json::type_error&) {
    RefuseAsJson(output.name(), "not UTF-8");
  }
}

std::string Quoted(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

void CloseList(std::string& out) {
  if (out.back() == ',') out.pop_back();
  out += ']';
}

}  // namespace

// NOLINTNEXTLINE(misc-no-recursion)
nlohmann::json ToJson(const google::protobuf::Message& message) {
  auto object = nlohmann::json::object();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* const field = message.GetDescriptor()->field(i);
    nlohmann::json& value = object[std::string(field->name())];
    value = field->is_repeated() ? nlohmann::json::array() : FieldToJson(message, field, 0);
    for (int index = 0;
         field->is_repeated() && index < message.GetReflection()->FieldSize(message, field);
         ++index)
      value.push_back(FieldToJson(message, field, index));
  }
  return object;
}

std::uint64_t JsonResponse::MostJsonBytes() const {
  std::uint64_t bytes = 0;
  for (int i = 0; i < response_.fields.outputs_size(); ++i) {
    const std::string& name = response_.fields.outputs(i).name();
    bytes += 256 + 2 * name.size();
    if (!forms_.IsBinary(name)) bytes += kMostCharactersForAByte * response_.contents[i].size();
  }
  return bytes;
}

void JsonResponse::Encode() {
  const inference::ModelInferResponse& fields = response_.fields;
  std::string json;
  json.reserve(MostJsonBytes());
  json +=
      fmt::format(R"({{"model_name":{},"model_version":{},"id":{},"outputs":[)",
                  Quoted(fields.model_name()), Quoted(fields.model_version()), Quoted(fields.id()));
  std::vector<int> binary;
  for (int i = 0; i < fields.outputs_size(); ++i) {
    const auto& output = fields.outputs(i);
    json += fmt::format(R"({{"name":{},"datatype":"{}","shape":[{}],)", Quoted(output.name()),
                        output.datatype(), fmt::join(output.shape(), ","));
    if (forms_.IsBinary(output.name())) {
      json +=
          fmt::format(R"("parameters":{{"binary_data_size":{}}})", response_.contents[i].size());
      binary.push_back(i);
    } else {
      json += R"("data":[)";
      AppendElements(output, response_.outputs[i].dtype(), response_.contents[i], json);
      CloseList(json);
    }
    json += "},";
  }
  CloseList(json);
  json += '}';
  if (!binary.empty()) json_length_ = json.size();
  body_ = RawResponse(std::move(json));
  for (const int i : binary)
    body_.Append(response_.outputs[i], std::as_bytes(std::span(response_.contents[i])));
}

}  // namespace tensorferry::gateway
