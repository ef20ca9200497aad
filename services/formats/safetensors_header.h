#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// The JSON of a .safetensors file.
namespace tensorferry::formats {

inline constexpr std::string_view kMetadataKey = "__metadata__";

// In the order written, with no key twice.
using Metadata = std::vector<std::pair<std::string, std::string>>;

struct HeaderEntry {
  std::string name;
  std::string dtype;
  std::vector<std::int64_t> shape;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

struct Header {
  Metadata metadata;
  std::vector<HeaderEntry> entries;  // In the order written, with no name twice.
};

// Throws Corrupt at the first thing that is malformed, or more than a message can hold.
Header ParseHeader(std::string_view json);

// std::nullopt unless `json` is an object of strings.
std::optional<Metadata> ParseMetadata(std::string_view json);

// Compact JSON, as the safetensors library writes it. Every string must be UTF-8.
std::string ToJson(const Header& header);
std::string ToJson(const Metadata& metadata);

bool IsUtf8(const std::string& text);

}  // namespace tensorferry::formats
