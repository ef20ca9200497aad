#include "protocol/layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <tuple>
#include <utility>

#include "base/check.h"
#include "base/hot_path.h"
#include "base/text.h"
#include "protocol/limits.h"
#include "tensorferry/error.h"
#include "tensorferry/strings.h"

namespace tensorferry::protocol {
namespace {

// Up to this many tensors, comparing names is quicker than hashing them.
constexpr std::size_t kMaxUnindexed = 8;

[[noreturn]] void Refuse(std::string_view name, std::string_view why) {
  throw InvalidArgument(fmt::format("tensor {}: {}", base::Quote(name), why));
}

}  // namespace

std::string FormOf(DType dtype, std::span<const std::int64_t> shape) {
  return fmt::format("{}[{}]", ToString(dtype), fmt::join(shape, ", "));
}

void CheckName(std::string_view what, std::string_view text) {
  if (text.size() <= kMaxNameBytes) return;
  throw InvalidArgument(fmt::format("the {} {} has {} bytes, and the limit is {}", what,
                                    base::Quote(text), text.size(), kMaxNameBytes));
}

Layout::Layout(std::size_t count) {
  if (count > kMaxTensors) {
    throw InvalidArgument(
        fmt::format("the message has {} tensors, and the limit is {}", count, kMaxTensors));
  }
  table_ = std::make_shared<Table>();
  table_->rows.reserve(count);
  table_->extents.reserve(2 * count);
  if (count > kMaxUnindexed) table_->by_name.resize(std::bit_ceil(2 * count));
}

void Layout::Add(std::string_view name, DType dtype, std::span<const std::int64_t> shape,
                 std::optional<std::uint64_t> offset) {
  TF_CHECK(table_.use_count() == 1 && size() < std::max(kMaxUnindexed, table_->by_name.size() / 2));
  CheckName("tensor name", name);
  if (shape.size() > kMaxRank) {
    Refuse(name, fmt::format("its rank is {}, and the limit is {}", shape.size(), kMaxRank));
  }
  std::uint64_t nbytes = 0;
  try {
    nbytes = ByteSize(dtype, shape);
  } catch (const InvalidArgument& error) {
    Refuse(name, error.what());
  }
  const std::uint64_t begin =
      offset.value_or((end_ + kTensorAlignment - 1) / kTensorAlignment * kTensorAlignment);
  if (begin > kMaxPayloadBytes || nbytes > kMaxPayloadBytes - begin) {
    Refuse(name, fmt::format("its {} take the message past the limit of {}",
                             base::FormatBytes(nbytes), base::FormatBytes(kMaxPayloadBytes)));
  }
  std::uint32_t* const bucket = table_->by_name.empty() ? nullptr : &table_->by_name[Bucket(name)];
  if (bucket != nullptr ? *bucket != 0 : Find(name).has_value())
    Refuse(name, "two tensors have this name");

  table_->rows.push_back({.offset = begin,
                          .nbytes = nbytes,
                          .name_begin = static_cast<std::uint32_t>(table_->names.size()),
                          .shape_begin = static_cast<std::uint32_t>(table_->extents.size()),
                          .dtype = dtype,
                          .name_size = static_cast<std::uint16_t>(name.size()),
                          .rank = static_cast<std::uint8_t>(shape.size()),
                          .is_tied = begin < end_ && nbytes != 0});
  if (bucket != nullptr) *bucket = static_cast<std::uint32_t>(table_->rows.size());
  table_->names += name;
  table_->extents.insert(table_->extents.end(), shape.begin(), shape.end());
  const std::uint64_t end = std::max(end_, begin + nbytes);
  nbytes_ += std::min(nbytes, end - end_);
  tensor_bytes_ += nbytes;
  end_ = end;
  footprint_ += sizeof(Row) + name.size() + shape.size_bytes();
}

TF_RARE_PATH bool Layout::HasRowsOf(const Layout& other) const {
  if (size() != other.size()) return false;
  for (std::size_t i = 0; i < size(); ++i) {
    const Item ours = (*this)[i];
    const Item theirs = other[i];
    if (ours.name != theirs.name || ours.dtype != theirs.dtype || ours.offset != theirs.offset ||
        !std::ranges::equal(ours.shape, theirs.shape)) {
      return false;
    }
  }
  return true;
}

// The bucket that holds `name`, or the empty one where it belongs.
std::size_t Layout::Bucket(std::string_view name) const {
  const std::size_t mask = table_->by_name.size() - 1;
  std::size_t bucket = std::hash<std::string_view>()(name) & mask;
  while (table_->by_name[bucket] != 0 && (*this)[table_->by_name[bucket] - 1].name != name) {
    bucket = (bucket + 1) & mask;
  }
  return bucket;
}

std::optional<std::size_t> Layout::Find(std::string_view name) const {
  if (!table_ || table_->by_name.empty()) {
    for (std::size_t index = 0; index < size(); ++index) {
      if ((*this)[index].name == name) return index;
    }
    return std::nullopt;
  }
  const std::uint32_t found = table_->by_name[Bucket(name)];
  if (found == 0) return std::nullopt;
  return found - 1;
}

Layout Layout::Select(std::span<const Selection> select) const {
  Layout selected(select.size());
  std::vector<std::tuple<std::uint64_t, std::size_t, std::vector<std::int64_t>>> in_order;
  for (const Selection& selection : select) {
    const auto index = Find(selection.name);
    if (!index) Refuse(selection.name, "the ticket has no such tensor");
    const Item item = (*this)[*index];
    const std::int64_t count = item.shape.empty() ? 0 : item.shape[0];
    RowRange rows = selection.begin || selection.end
                        ? Rows(item, selection.begin.value_or(0), selection.end.value_or(count))
                        : RowRange{.shape = {item.shape.begin(), item.shape.end()}};
    in_order.emplace_back(item.offset + rows.offset, *index, std::move(rows.shape));
  }
  std::ranges::sort(in_order);
  for (const auto& [offset, index, shape] : in_order) {
    const Item item = (*this)[index];
    if (selected.Find(item.name)) Refuse(item.name, "it is selected twice");
    selected.Add(item.name, item.dtype, shape, offset);
  }
  return selected;
}

RowRange Rows(const Layout::Item& tensor, std::int64_t begin, std::int64_t end) {
  if (tensor.dtype == kStrings)
    Refuse(tensor.name,
           "strings have no rows of their own in memory. Take them all, and slice that");
  if (tensor.shape.empty()) Refuse(tensor.name, "a 0-d tensor has no rows");
  if (begin < 0 || begin > end || end > tensor.shape[0]) {
    Refuse(tensor.name,
           fmt::format("rows [{}, {}) are not among its {}", begin, end, tensor.shape[0]));
  }
  RowRange rows{.shape = {tensor.shape.begin(), tensor.shape.end()}};
  auto skipped_bits = static_cast<std::uint64_t>(begin) * tensor.dtype.bits * tensor.dtype.lanes;
  for (const std::int64_t extent : tensor.shape.subspan(1)) skipped_bits *= extent;
  if (skipped_bits % 8 != 0) Refuse(tensor.name, fmt::format("row {} starts inside a byte", begin));
  rows.shape[0] = end - begin;
  rows.offset = skipped_bits / 8;
  rows.nbytes = ByteSize(tensor.dtype, rows.shape);
  return rows;
}

std::vector<TensorCut> CutsOf(const Layout& rows, std::span<const Selection> select) {
  std::vector<TensorCut> cuts;
  for (const Selection& selection : select) {
    if (selection.inner.empty()) continue;
    const std::size_t index = rows.Find(selection.name).value();
    const Layout::Item item = rows[index];
    if (item.dtype == kStrings) Refuse(item.name, "strings cannot be sliced. Take them all");
    if (selection.inner.size() >= item.shape.size()) {
      Refuse(item.name, fmt::format("{} axes are sliced, and it has {}", selection.inner.size() + 1,
                                    item.shape.size()));
    }
    TensorCut cut{index, 0, {item.shape.begin(), item.shape.end()}};
    cut.strides.resize(cut.shape.size());
    std::uint64_t stride = item.nbytes == 0 ? 0 : 1;
    for (std::size_t axis = cut.shape.size(); axis-- > 0; stride *= item.shape[axis]) {
      cut.strides[axis] = static_cast<std::int64_t>(stride);
      if (axis == 0 || axis > selection.inner.size()) continue;
      const std::int64_t begin = selection.inner[axis - 1].begin.value_or(0);
      const std::int64_t end = selection.inner[axis - 1].end.value_or(item.shape[axis]);
      if (begin < 0 || begin > end || end > item.shape[axis]) {
        Refuse(item.name, fmt::format("[{}, {}) is not within the {} of its axis {}", begin, end,
                                      item.shape[axis], axis));
      }
      cut.shape[axis] = end - begin;
      cut.offset += begin * stride;
    }
    if (std::ranges::equal(cut.shape, item.shape)) continue;
    const std::uint64_t bits = std::uint64_t{item.dtype.bits} * item.dtype.lanes;
    if (bits % 8 != 0) Refuse(item.name, "only whole rows can be taken of elements below a byte");
    cut.offset *= bits / 8;
    cuts.push_back(std::move(cut));
  }
  return cuts;
}

}  // namespace tensorferry::protocol
