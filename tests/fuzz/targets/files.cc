// .npy and .safetensors files.

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/check.h"
#include "formats/detect.h"
#include "formats/npy.h"
#include "formats/safetensors.h"
#include "fuzz/targets/target.h"

namespace tensorferry::fuzz {
namespace {

using formats::Contents;

std::string Join(const formats::EncodedFile& file) {
  std::string bytes;
  for (const formats::Bytes part : file.parts) bytes += formats::TextOf(part);
  return bytes;
}

bool Same(const TensorRef& a, const TensorRef& b) {
  return a.name == b.name && a.dtype == b.dtype && a.shape == b.shape &&
         formats::TextOf(formats::BytesOf(a)) == formats::TextOf(formats::BytesOf(b));
}

// Whatever is read must survive being written and read again, which also touches every byte.
bool RunFile(std::string_view input, const std::string& path) {
  Contents first;
  if (!Accepts<Corrupt>([&] { first = formats::ParseFile(formats::BytesOf(input), path); })) {
    return false;
  }
  const std::string file = Join(formats::EncodeSafetensors(first));
  const Contents again = formats::ParseSafetensors(formats::BytesOf(file));
  TF_CHECK(again.meta == first.meta);
  TF_CHECK(std::equal(first.tensors.begin(), first.tensors.end(), again.tensors.begin(),
                      again.tensors.end(), Same));
  return true;
}

std::string NpyFile(char version, std::string_view descr, std::string_view fortran_order,
                    std::string_view shape, std::size_t size) {
  const std::string header = fmt::format(
      "{{'descr': '{}', 'fortran_order': {}, 'shape': {}, }}  \n", descr, fortran_order, shape);
  return std::string(formats::kNpyMagic) + version + '\0' + static_cast<char>(header.size()) +
         std::string(version == 1 ? 1 : 3, '\0') + header + std::string(size, 'x');
}

std::vector<std::string> NpySeeds() {
  return {NpyFile(1, "<f4", "False", "(2, 3)", 24), NpyFile(2, ">i2", "True", "(2, 1, 4)", 16),
          NpyFile(3, ">c8", "False", "()", 8), NpyFile(1, "|b1", "True", "(0,)", 0)};
}

std::vector<std::string> SafetensorsSeeds() {
  const std::array<std::uint64_t, 4> data = {1, 2, 3, 4};
  const Contents plain{{{"k", data.data(), kBFloat16, {2, 3}},
                        {"scale", data.data(), kFloat64, {}},
                        {"fp4", data.data(), kFloat4E2M1FNx2, {4}},
                        {"none", data.data(), kBool, {0, 2}}},
                       R"({"format":"pt"})"};
  // All of this needs stand-ins.
  const Contents odd{{{"\xff", data.data(), kComplex128, {2}},
                      {"__metadata__", data.data(), DType{99, 3, 5}, {3}}},
                     "\x80 not JSON"};
  return {Join(formats::EncodeSafetensors({})), Join(formats::EncodeSafetensors(plain)),
          Join(formats::EncodeSafetensors(odd)), Join(formats::EncodeSafetensors(odd, 0))};
}

}  // namespace

Target Npy() {
  return {"npy", NpySeeds, [](std::string_view input) { return RunFile(input, "t.npy"); }};
}

Target Safetensors() {
  return {"safetensors", SafetensorsSeeds,
          [](std::string_view input) { return RunFile(input, "t.safetensors"); }};
}

}  // namespace tensorferry::fuzz
