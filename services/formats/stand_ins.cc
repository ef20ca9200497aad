#include "formats/stand_ins.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <set>

#include "base/text.h"
#include "formats/checks.h"
#include "formats/safetensors_dtypes.h"
#include "protocol/limits.h"

namespace tensorferry::formats {
namespace {

constexpr std::string_view kPrefix = "tensorferry.";
constexpr const char* kMetaText = "tensorferry.meta";
constexpr const char* kMetaHex = "tensorferry.meta_hex";
constexpr const char* kMetadataTensor = "tensorferry.metadata";
// Each of these is followed by the tensor's name in the file.
constexpr const char* kNameHex = "tensorferry.name_hex.";
constexpr const char* kType = "tensorferry.type.";

std::string ToHex(std::string_view text) {
  return fmt::format("{:02x}", fmt::join(BytesOf(text), ""));
}

template <typename Number>
Number ParseNumber(std::string_view text, int radix) {
  Number number = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), number, radix);
  if (parsed.ec != std::errc() || parsed.ptr != text.data() + text.size()) {
    Refuse("its '{}' metadata has {} in place of a number", kPrefix, base::Quote(text));
  }
  return number;
}

std::string FromHex(std::string_view hex) {
  std::string text;
  for (std::size_t at = 0; at < hex.size(); at += 2) {
    text += static_cast<char>(ParseNumber<std::uint8_t>(hex.substr(at, 2), 16));
  }
  return text;
}

// The part of `meta` that other programs can read as ordinary metadata: all of it, or none.
Metadata OrdinaryMetadata(std::string_view meta) {
  Metadata pairs = ParseMetadata(meta).value_or(Metadata());
  const bool reserved = std::any_of(
      pairs.begin(), pairs.end(), [](const auto& pair) { return pair.first.starts_with(kPrefix); });
  return reserved ? Metadata() : pairs;
}

std::string ToMeta(const Metadata& metadata) { return metadata.empty() ? "" : ToJson(metadata); }

void StoreMeta(const std::string& meta, Storable& out) {
  out.metadata = OrdinaryMetadata(meta);
  if (ToMeta(out.metadata) == meta) return;
  const bool is_text = IsUtf8(meta);
  const char* key = is_text ? kMetaText : kMetaHex;
  if (out.metadata.empty()) out.notes.push_back(fmt::format("its meta is the metadata '{}'", key));
  out.metadata.emplace_back(key, is_text ? meta : ToHex(meta));
}

void StoreType(TensorRef& tensor, Storable& out) {
  const std::optional<HeaderEntry> entry = ToEntry(tensor);
  if (entry && FromEntry(*entry).dtype == tensor.dtype) return;
  std::vector<std::int64_t> numbers = {tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes};
  numbers.insert(numbers.end(), tensor.shape.begin(), tensor.shape.end());
  out.metadata.emplace_back(kType + tensor.name, fmt::format("{}", fmt::join(numbers, ",")));
  if (entry) return;

  out.notes.push_back(fmt::format("tensor {} is stored as U8, as safetensors cannot hold its {}",
                                  base::Quote(tensor.name), ToString(tensor.dtype)));
  const std::int64_t item_bits = std::int64_t{tensor.dtype.bits} * tensor.dtype.lanes;
  if (item_bits % 8 == 0 && tensor.shape.size() < protocol::kMaxRank) {
    tensor.shape.push_back(item_bits / 8);
  } else {
    tensor.shape = {static_cast<std::int64_t>(BytesOf(tensor).size())};
  }
  tensor.dtype = kUInt8;
}

void RestoreType(std::string_view record, TensorRef& tensor) {
  const auto next = [&record] {
    const std::string_view field = record.substr(0, record.find(','));
    record.remove_prefix(std::min(field.size() + 1, record.size()));
    return field;
  };
  const std::uint64_t size = BytesOf(tensor).size();
  tensor.dtype = {ParseNumber<std::uint8_t>(next(), 10), ParseNumber<std::uint8_t>(next(), 10),
                  ParseNumber<std::uint16_t>(next(), 10)};
  tensor.shape.clear();
  while (!record.empty()) {
    AddExtent(tensor.shape, ParseNumber<std::uint64_t>(next(), 10), tensor.name);
  }
  if (CheckedSize(tensor) != size) {
    Refuse("its metadata {} does not fit that tensor's {} bytes", base::Quote(kType + tensor.name),
           size);
  }
}

// `names` has the name in the file of each tensor.
Storable Store(const Contents& contents, std::vector<std::string> names) {
  Storable out{.tensors = contents.tensors};
  StoreMeta(contents.meta, out);
  for (std::size_t i = 0; i < names.size(); ++i) {
    TensorRef& tensor = out.tensors[i];
    if (names[i] != tensor.name) {
      out.metadata.emplace_back(kNameHex + names[i], ToHex(tensor.name));
      out.notes.push_back(fmt::format("tensor {} is stored as {}", base::Quote(tensor.name),
                                      base::Quote(names[i])));
      tensor.name = std::move(names[i]);
    }
    StoreType(tensor, out);
  }
  return out;
}

void TakeMetadataFromTensor(Storable& stored) {
  if (stored.metadata != Metadata{{kMetadataTensor, "tensor"}}) return;
  std::optional<Metadata> metadata;
  if (!stored.tensors.empty() && stored.tensors.back().name == kMetadataTensor) {
    metadata = ParseMetadata(TextOf(BytesOf(stored.tensors.back())));
  }
  if (!metadata) Refuse("its last tensor should be '{}', with its metadata", kMetadataTensor);
  stored.metadata = std::move(*metadata);
  stored.tensors.pop_back();
}

}  // namespace

Storable MakeStorable(const Contents& contents) {
  std::set<std::string> taken = {std::string(kMetadataKey)};
  for (const TensorRef& tensor : contents.tensors) taken.insert(tensor.name);
  std::vector<std::string> names;
  for (const TensorRef& tensor : contents.tensors) {
    std::string name = tensor.name;
    if (name == kMetadataKey || !IsUtf8(name)) {
      name = base::Escape(name);
      while (!taken.insert(name).second) name += '_';
    }
    names.push_back(std::move(name));
  }
  return Store(contents, std::move(names));
}

Storable MakeStorableWithSmallHeader(const Contents& contents) {
  std::vector<std::string> names(contents.tensors.size());
  for (std::size_t i = 0; i < names.size(); ++i) names[i] = std::to_string(i);
  Storable out = Store(contents, std::move(names));
  const auto json = std::make_shared<std::string>(ToJson(out.metadata));
  out.tensors.push_back({.name = kMetadataTensor,
                         .data = json->data(),
                         .dtype = kUInt8,
                         .shape = {static_cast<std::int64_t>(json->size())},
                         .owner = json});
  out.metadata = {{kMetadataTensor, "tensor"}};
  out.notes = {fmt::format("its names and meta overflow a header, so they are in the tensor '{}'",
                           kMetadataTensor)};
  return out;
}

Contents Restore(Storable stored) {
  TakeMetadataFromTensor(stored);
  std::map<std::string, std::string> unused(stored.metadata.begin(), stored.metadata.end());
  for (TensorRef& tensor : stored.tensors) {
    if (auto type = unused.extract(kType + tensor.name)) RestoreType(type.mapped(), tensor);
    if (auto name = unused.extract(kNameHex + tensor.name)) tensor.name = FromHex(name.mapped());
  }
  std::erase_if(stored.metadata, [&](const auto& pair) { return !unused.contains(pair.first); });
  Contents contents{.tensors = std::move(stored.tensors), .meta = ToMeta(stored.metadata)};

  std::optional<std::string> exact;
  if (auto text = unused.extract(kMetaText)) {
    exact = std::move(text.mapped());
  } else if (auto hex = unused.extract(kMetaHex)) {
    exact = FromHex(hex.mapped());
  }
  if (exact) {
    // If the other keys have been edited since, the record alone would lose the edits.
    const Metadata implied = OrdinaryMetadata(*exact);
    if (unused == decltype(unused)(implied.begin(), implied.end())) contents.meta = *exact;
  }
  return contents;
}

}  // namespace tensorferry::formats
