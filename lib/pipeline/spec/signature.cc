#include "pipeline/spec/signature.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/text.h"
#include "config/words.h"
#include "tensorferry/error.h"
#include "tensorferry/strings.h"

namespace tensorferry::pipeline {
namespace {

struct NamedType {
  DType dtype;
  std::string_view inference_name;
};

constexpr std::array<NamedType, 19> kNamedTypes = {{{kBool, "BOOL"},
                                                    {kUInt8, "UINT8"},
                                                    {kUInt16, "UINT16"},
                                                    {kUInt32, "UINT32"},
                                                    {kUInt64, "UINT64"},
                                                    {kInt8, "INT8"},
                                                    {kInt16, "INT16"},
                                                    {kInt32, "INT32"},
                                                    {kInt64, "INT64"},
                                                    {kFloat16, "FP16"},
                                                    {kFloat32, "FP32"},
                                                    {kFloat64, "FP64"},
                                                    {kBFloat16, "BF16"},
                                                    {kStrings, "BYTES"},
                                                    {kComplex64, ""},
                                                    {kComplex128, ""},
                                                    {kFloat8E4M3FN, ""},
                                                    {kFloat8E5M2, ""},
                                                    {kFloat4E2M1FNx2, ""}}};

}  // namespace

DType ParseDType(std::string_view name) {
  const std::string wanted = config::Lowercase(config::Trim(name));
  std::vector<std::string> names;
  for (const NamedType& type : kNamedTypes) {
    names.push_back(ToString(type.dtype));
    if (wanted == names.back()) return type.dtype;
    if (!wanted.empty() && wanted == config::Lowercase(type.inference_name)) return type.dtype;
  }
  config::Expected(fmt::format("one of {}", fmt::join(names, ", ")), name);
}

std::optional<DType> FromInferenceName(std::string_view name) {
  const auto* const found = std::ranges::find(kNamedTypes, name, &NamedType::inference_name);
  return name.empty() || found == kNamedTypes.end() ? std::nullopt : std::optional(found->dtype);
}

std::string_view InferenceName(DType dtype) {
  const auto* const found = std::ranges::find(kNamedTypes, dtype, &NamedType::dtype);
  return found == kNamedTypes.end() ? "" : found->inference_name;
}

std::optional<std::string> Signature::Check(std::string_view role, std::string_view name,
                                            DType dtype,
                                            std::span<const std::int64_t> shape) const {
  if (tensors.empty()) return std::nullopt;
  const auto spec = std::ranges::find(tensors, name, &TensorSpec::name);
  if (spec == tensors.end()) {
    std::vector<std::string> names;
    names.reserve(tensors.size());
    for (const TensorSpec& one : tensors) names.push_back(base::Quote(one.name));
    return fmt::format("{} is not among the pipeline's {}s: {}", base::Quote(name), role,
                       fmt::join(names, ", "));
  }
  const auto fits = [](std::int64_t wanted, std::int64_t found) {
    return wanted == -1 || wanted == found;
  };
  if (spec->dtype == dtype && (!spec->shape || std::ranges::equal(*spec->shape, shape, fits)))
    return std::nullopt;
  return fmt::format("the {} {} is {}[{}], and the pipeline declares {}{}", role, base::Quote(name),
                     ToString(dtype), fmt::join(shape, ", "), ToString(spec->dtype),
                     spec->shape ? fmt::format("[{}]", fmt::join(*spec->shape, ", ")) : "");
}

}  // namespace tensorferry::pipeline
