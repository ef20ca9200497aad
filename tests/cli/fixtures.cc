#include "cli/fixtures.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "formats/detect.h"

namespace tensorferry::testing {
namespace {

std::string LittleEndian(std::uint64_t number, std::size_t width) {
  return {reinterpret_cast<const char*>(&number), width};
}

}  // namespace

std::string Noise(std::size_t size) {
  std::string bytes(size + 8, '\0');
  std::uint64_t state = size;
  for (std::size_t at = 0; at < size; at += 8) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    std::memcpy(bytes.data() + at, &state, 8);
  }
  bytes.resize(size);
  return bytes;
}

std::string Safetensors(std::string header, std::string_view data) {
  while (header.size() % 8 != 0) header += ' ';
  return LittleEndian(header.size(), 8).append(header).append(data);
}

std::string NpyWithHeader(std::string header, std::string_view data, int version) {
  const std::size_t width = version == 1 ? 2 : 4;
  while ((8 + width + header.size() + 1) % 64 != 0) header += ' ';
  header += '\n';
  return "\x93NUMPY" + LittleEndian(static_cast<std::uint64_t>(version), 2) +
         LittleEndian(header.size(), width).append(header).append(data);
}

std::string Npy(std::string_view descr, std::string_view shape, std::string_view data) {
  return NpyWithHeader(
      fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': {}, }}", descr, shape), data);
}

std::string Blob(std::size_t size) {
  return Safetensors(
      fmt::format(R"({{"blob":{{"dtype":"U8","shape":[{0}],"data_offsets":[0,{0}]}}}})", size),
      Noise(size));
}

Strings Summary(const formats::Contents& contents) {
  Strings lines;
  for (const TensorRef& tensor : contents.tensors) {
    lines.push_back(fmt::format("{} {}[{}] {}", tensor.name, ToString(tensor.dtype),
                                fmt::join(tensor.shape, ","),
                                formats::TextOf(formats::BytesOf(tensor))));
  }
  return lines;
}

std::string ReadFile(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return std::move(bytes).str();
}

void WriteFile(const std::string& path, std::string_view bytes) {
  ASSERT_TRUE(std::ofstream(path, std::ios::binary) << bytes << std::flush) << path;
}

Strings ListDirectory(const std::string& path) {
  Strings names;
  for (const auto& entry : std::filesystem::directory_iterator(path)) {
    names.push_back(entry.path().filename());
  }
  std::sort(names.begin(), names.end());
  return names;
}

::testing::AssertionResult Contains(const std::string& text, std::string_view part) {
  if (text.find(part) != std::string::npos) return ::testing::AssertionSuccess() << text;
  return ::testing::AssertionFailure() << "no \"" << part << "\" in:\n" << text;
}

::testing::AssertionResult Refuses(std::string_view file, const std::string& path,
                                   std::string_view cause) {
  // An exact copy on the heap lets a sanitizer see any read past the end.
  const formats::Bytes bytes = formats::BytesOf(file);
  const std::vector<std::byte> exact(bytes.begin(), bytes.end());
  try {
    formats::ParseFile(exact, path);
  } catch (const Corrupt& error) {
    return Contains(error.what(), cause);
  }
  return ::testing::AssertionFailure() << "accepted, despite: " << cause;
}

}  // namespace tensorferry::testing
