#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorferry/endpoint.h"
#include "tensorferry/tensor.h"

namespace tensorferry::protocol {

// Throws InvalidArgument if `text` is longer than a name may be. `what` is "request_id" or the
// like.
void CheckName(std::string_view what, std::string_view text);

// "float32[2, 3]"
std::string FormOf(DType dtype, std::span<const std::int64_t> shape);

// Where each tensor of a message lies in its payload. It is valid by construction: names are
// unique, and everything is within the limits. Tensors are in order, but for those that are tied.
// Copies share one table, so Add is only for a layout that has not been copied.
class Layout {
 public:
  struct Item {
    std::string_view name;
    DType dtype;
    std::span<const std::int64_t> shape;
    std::uint64_t offset = 0;
    std::uint64_t nbytes = 0;
    bool is_tied = false;  // It shares bytes with an earlier one.
  };

  Layout() = default;
  // For at most `count` tensors. This and Add throw InvalidArgument.
  explicit Layout(std::size_t count);

  // Places a tensor at `offset`, or else at the next aligned place.
  void Add(std::string_view name, DType dtype, std::span<const std::int64_t> shape,
           std::optional<std::uint64_t> offset = {});

  std::size_t size() const { return table_ ? table_->rows.size() : 0; }
  Item operator[](std::size_t index) const {
    const Row& row = table_->rows[index];
    return {.name = {table_->names.data() + row.name_begin, row.name_size},
            .dtype = row.dtype,
            .shape = {table_->extents.data() + row.shape_begin, row.rank},
            .offset = row.offset,
            .nbytes = row.nbytes,
            .is_tied = row.is_tied};
  }
  std::optional<std::size_t> Find(std::string_view name) const;

  std::uint64_t end() const { return end_; }        // Of the last tensor.
  std::uint64_t nbytes() const { return nbytes_; }  // Without the padding. Tied bytes count once.
  std::uint64_t tensor_bytes() const { return tensor_bytes_; }  // The sum of the tensors' sizes.
  std::uint64_t footprint() const { return footprint_; }        // Of the table itself.

  bool operator==(const Layout& other) const {
    return table_ == other.table_ || (end_ == other.end_ && HasRowsOf(other));
  }

  // The selected rows, where they lie in the same payload, and in that order. Throws
  // InvalidArgument.
  Layout Select(std::span<const Selection> select) const;

 private:
  struct Row {
    std::uint64_t offset;
    std::uint64_t nbytes;
    std::uint32_t name_begin;
    std::uint32_t shape_begin;
    DType dtype;
    std::uint16_t name_size;
    std::uint8_t rank;
    bool is_tied;
  };

  struct Table {
    std::vector<Row> rows;
    std::string names;
    std::vector<std::int64_t> extents;
    // Open addressing. Each is a row's index + 1, or 0. A small table has none.
    std::vector<std::uint32_t> by_name;
  };

  std::size_t Bucket(std::string_view name) const;
  bool HasRowsOf(const Layout& other) const;

  std::shared_ptr<Table> table_;
  std::uint64_t footprint_ = 0;
  std::uint64_t end_ = 0;
  std::uint64_t nbytes_ = 0;
  std::uint64_t tensor_bytes_ = 0;
};

// A place in a layout's tensors, taken as following one another with no padding.
class Cursor {
 public:
  // Moves on by `size` bytes, which must remain. For each tensor on the way it calls `visit` with
  // its index, the offset within it, the bytes passed so far, and the count.
  template <typename Visit>
  void Advance(const Layout& layout, std::uint64_t size, const Visit& visit) {
    for (std::uint64_t done = 0; done < size;) {
      const std::uint64_t count = std::min(size - done, layout[index_].nbytes - within_);
      if (count > 0) visit(index_, within_, done, count);
      done += count;
      within_ = count > 0 ? within_ + count : 0;
      if (count == 0) ++index_;
    }
  }

 private:
  std::size_t index_ = 0;
  std::uint64_t within_ = 0;
};

// Rows [begin, end) of a dense tensor's first dimension.
struct RowRange {
  std::vector<std::int64_t> shape;
  std::uint64_t offset = 0;  // From the tensor's start.
  std::uint64_t nbytes = 0;
};

// Throws InvalidArgument, naming the tensor, unless the rows exist and start on a byte.
RowRange Rows(const Layout::Item& tensor, std::int64_t begin, std::int64_t end);

// A box within one tensor of a layout.
struct TensorCut {
  std::size_t index = 0;
  std::uint64_t offset = 0;  // From the tensor's start.
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;  // In elements.
};

// For the result of Layout::Select: the tensors of which `select` wants only part of each row.
// Throws InvalidArgument.
std::vector<TensorCut> CutsOf(const Layout& rows, std::span<const Selection> select);

}  // namespace tensorferry::protocol
