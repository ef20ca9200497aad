#include "formats/safetensors.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/check.h"
#include "base/text.h"
#include "formats/checks.h"
#include "formats/safetensors_dtypes.h"
#include "formats/safetensors_header.h"
#include "formats/stand_ins.h"

namespace tensorferry::formats {
namespace {

constexpr std::size_t kLengthBytes = 8;

// The indices up to `count`, stably sorted by `key`.
template <typename Key>
std::vector<std::size_t> OrderBy(std::size_t count, const Key& key) {
  std::vector<std::size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    return std::pair(key(a), a) < std::pair(key(b), b);
  });
  return order;
}

// Points each tensor at its bytes. As in the library, they must cover `data` exactly.
std::vector<TensorRef> Locate(const std::vector<HeaderEntry>& entries, Bytes data) {
  std::vector<TensorRef> tensors(entries.size());
  std::uint64_t offset = 0;
  const auto place = [&](std::size_t i) { return std::pair(entries[i].begin, entries[i].end); };
  for (const std::size_t i : OrderBy(entries.size(), place)) {
    const HeaderEntry& entry = entries[i];
    const std::string what = "tensor " + base::Quote(entry.name);
    tensors[i] = FromEntry(entry);
    const std::uint64_t size = CheckedSize(tensors[i]);
    if (entry.end < entry.begin || entry.end - entry.begin != size) {
      Refuse("{} takes {} bytes by its dtype and shape, but its offsets are {} and {}", what, size,
             entry.begin, entry.end);
    }
    if (entry.begin != offset) {
      Refuse("{} {}: it starts at {}, not {}", what,
             entry.begin < offset ? "overlaps another" : "follows a gap", entry.begin, offset);
    }
    tensors[i].data = Take(data, size, what).data();
    offset = entry.end;
  }
  if (!data.empty()) Refuse("{} bytes follow its last tensor", data.size());
  return tensors;
}

EncodedFile Encode(Storable stored) {
  const std::vector<TensorRef>& tensors = stored.tensors;
  EncodedFile file{.parts = {Bytes()}, .notes = std::move(stored.notes)};
  Header header{std::move(stored.metadata), std::vector<HeaderEntry>(tensors.size())};

  // The header keeps the message's order. The data go widest first, so that all are aligned.
  std::uint64_t offset = 0;
  const auto narrowness = [&](std::size_t i) { return -std::max(tensors[i].dtype.bits / 8, 1); };
  for (const std::size_t i : OrderBy(tensors.size(), narrowness)) {
    std::optional<HeaderEntry> entry = ToEntry(tensors[i]);
    TF_CHECK(entry.has_value());
    file.parts.push_back(BytesOf(tensors[i]));
    if (tensors[i].owner) file.owned.push_back(tensors[i].owner);
    entry->begin = offset;
    entry->end = offset += file.parts.back().size();
    header.entries[i] = std::move(*entry);
  }

  std::string json = ToJson(header);
  json.append((kLengthBytes - json.size() % kLengthBytes) % kLengthBytes, ' ');
  const std::uint64_t length = json.size();
  json.insert(0, TextOf(std::as_bytes(std::span(&length, 1))));
  const auto head = std::make_shared<std::string>(std::move(json));
  file.parts.front() = BytesOf(*head);
  file.owned.push_back(head);
  return file;
}

}  // namespace

Contents ParseSafetensors(Bytes file) {
  const std::uint64_t length = TakeNumber(file, kLengthBytes, "the header's length");
  if (length > kMaxSafetensorsHeader) {
    Refuse("it is not a .safetensors file: its header would take {}, and the most is 100 MB",
           base::FormatBytes(length));
  }
  Header header = ParseHeader(TextOf(Take(file, length, "the header")));
  return Restore({Locate(header.entries, file), std::move(header.metadata)});
}

EncodedFile EncodeSafetensors(const Contents& contents, std::uint64_t max_header) {
  EncodedFile file = Encode(MakeStorable(contents));
  if (file.parts.front().size() - kLengthBytes <= max_header) return file;
  return Encode(MakeStorableWithSmallHeader(contents));
}

}  // namespace tensorferry::formats
