#include "formats/safetensors_dtypes.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "formats/checks.h"

namespace tensorferry::formats {
namespace {

constexpr DType kFloat4{17, 4};

constexpr auto kTypes = std::to_array<std::pair<std::string_view, DType>>({
    {"BOOL", kBool},          {"F4", kFloat4},
    {"F6_E2M3", {15, 6}},     {"F6_E3M2", {16, 6}},
    {"U8", kUInt8},           {"I8", kInt8},
    {"F8_E5M2", kFloat8E5M2}, {"F8_E4M3", kFloat8E4M3FN},
    {"F8_E8M0", {14, 8}},     {"F8_E4M3FNUZ", {11, 8}},
    {"F8_E5M2FNUZ", {13, 8}}, {"I16", kInt16},
    {"U16", kUInt16},         {"F16", kFloat16},
    {"BF16", kBFloat16},      {"I32", kInt32},
    {"U32", kUInt32},         {"F32", kFloat32},
    {"C64", kComplex64},      {"F64", kFloat64},
    {"I64", kInt64},          {"U64", kUInt64},
});

// The format has no padding bits.
bool FillsWholeBytes(DType dtype, const std::vector<std::int64_t>& shape) {
  std::int64_t spare_bits = dtype.bits % 8;
  for (const std::int64_t extent : shape) spare_bits = spare_bits * (extent % 8) % 8;
  return spare_bits == 0;
}

}  // namespace

TensorRef FromEntry(const HeaderEntry& entry) {
  const auto* found = std::find_if(kTypes.begin(), kTypes.end(),
                                   [&](const auto& type) { return type.first == entry.dtype; });
  if (found == kTypes.end()) {
    Refuse("tensor {} has the unknown dtype {}", base::Quote(entry.name), base::Quote(entry.dtype));
  }
  TensorRef tensor{.name = entry.name, .dtype = found->second, .shape = entry.shape};
  if (!FillsWholeBytes(tensor.dtype, tensor.shape)) {
    Refuse("the {} elements of tensor {} end within a byte", entry.dtype, base::Quote(entry.name));
  }
  // The file counts single F4 values, where torch counts pairs.
  if (tensor.dtype == kFloat4 && tensor.shape.back() % 2 == 0) {
    tensor.dtype = kFloat4E2M1FNx2;
    tensor.shape.back() /= 2;
  }
  return tensor;
}

std::optional<HeaderEntry> ToEntry(const TensorRef& tensor) {
  HeaderEntry entry{.name = tensor.name, .shape = tensor.shape};
  DType dtype = tensor.dtype;
  if (dtype == kFloat4E2M1FNx2 && !entry.shape.empty()) {
    dtype = kFloat4;
    entry.shape.back() *= 2;
  }
  const auto* found = std::find_if(kTypes.begin(), kTypes.end(),
                                   [dtype](const auto& type) { return type.second == dtype; });
  if (found == kTypes.end() || !FillsWholeBytes(dtype, entry.shape)) return std::nullopt;
  entry.dtype = found->first;
  return entry;
}

}  // namespace tensorferry::formats
