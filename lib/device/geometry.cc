#include "device/geometry.h"

#include <algorithm>
#include <cstring>

#include "base/interrupt.h"
#include "device/run_copier.h"

namespace tensorferry::device {
namespace {

constexpr std::int64_t kBytesBetweenChecks = 1 << 20;

template <bool kGather>
void CopyRun(std::byte* in_tensor, std::byte* packed, std::size_t size) {
  std::memcpy(kGather ? packed : in_tensor, kGather ? in_tensor : packed, size);
}

// A constant size lets the compiler turn each copy into one load and store.
template <bool kGather, std::size_t kSize>
void CopyRow(Geometry::Axis axis, std::size_t size, std::byte* row, std::byte* packed) {
  for (std::int64_t i = 0; i < axis.count; ++i) {
    CopyRun<kGather>(row + i * axis.step, packed + i * size, kSize != 0 ? kSize : size);
  }
}

template <bool kGather>
auto RowCopier(std::size_t size) {
  switch (size) {
    case 1:
      return CopyRow<kGather, 1>;
    case 2:
      return CopyRow<kGather, 2>;
    case 4:
      return CopyRow<kGather, 4>;
    case 8:
      return CopyRow<kGather, 8>;
    default:
      return CopyRow<kGather, 0>;
  }
}

}  // namespace

Geometry::Geometry(const View& view)
    : nbytes_(view.pages != nullptr ? ByteSize(view.dtype, view.PackedShape())
                                    : ByteSize(view.dtype, view.shape)),
      run_(nbytes_) {
  if (nbytes_ == 0 || view.IsDense()) return;
  const std::int64_t element = std::int64_t{view.dtype.bits} * view.dtype.lanes / 8;
  std::int64_t run = element;
  std::int64_t dense_step = element;
  for (auto i = std::ssize(view.shape); i-- > 0;) {
    Axis axis{view.shape[i], dense_step, view.pages != nullptr && view.pages->axis == i};
    if (view.strides.empty()) {
      dense_step *= axis.count;
    } else {
      axis.step = axis.count == 1 ? 0 : view.strides[i] * element;
    }
    if (axis.paged) {
      pages_ = view.pages->indices;
      axis.count = std::ssize(pages_);
      axes_.push_back(axis);
    } else if (axes_.empty() && axis.step == run) {
      run *= axis.count;
    } else if (axis.count > 1) {
      axes_.push_back(axis);
    }
  }
  run_ = run;
}

std::int64_t Geometry::Reach(bool upwards) const {
  std::int64_t offset = 0;
  for (const Axis& axis : axes_) {
    std::int64_t first = 0;
    std::int64_t last = axis.count - 1;
    if (axis.paged) {
      const auto [least, most] = std::minmax_element(pages_.begin(), pages_.end());
      first = *least;
      last = *most;
    }
    offset += axis.step * (upwards == (axis.step > 0) ? last : first);
  }
  return offset;
}

bool Geometry::MergesPages() const {
  return axes_.front().paged && axes_.front().step == static_cast<std::int64_t>(run_);
}

void Geometry::ForEachRow(std::size_t depth, std::int64_t offset,
                          const std::function<void(std::int64_t)>& visit) const {
  if (depth == 1) return visit(offset);
  const Axis& axis = axes_[depth - 1];
  for (std::int64_t i = 0; i < axis.count; ++i) {
    ForEachRow(depth - 1, offset + Place(axis, i), visit);
  }
}

void Geometry::ForEachRun(const Visit& visit) const {
  if (nbytes_ == 0) return;
  if (axes_.empty()) return visit(0, run_);
  const Axis& inner = axes_.front();
  const bool merges = MergesPages();
  ForEachRow(axes_.size(), 0, [&](std::int64_t row) {
    for (std::int64_t begin = 0, end = 1; begin < inner.count; begin = end++) {
      while (merges && end < inner.count && pages_[end] == pages_[end - 1] + 1) ++end;
      visit(row + Place(inner, begin), (end - begin) * run_);
    }
  });
}

std::uint64_t Geometry::CountRuns() const {
  if (nbytes_ == 0) return 0;
  if (axes_.empty() || !MergesPages()) return nbytes_ / run_;
  std::uint64_t in_a_row = 1;
  for (std::size_t i = 1; i < pages_.size(); ++i) in_a_row += pages_[i] != pages_[i - 1] + 1;
  return nbytes_ / run_ / pages_.size() * in_a_row;
}

template <bool kGather>
void Geometry::CopyRuns(std::byte* tensor, std::byte* packed) const {
  const std::byte* checked = packed;
  const auto advance = [&](std::uint64_t size) {
    packed += size;
    if (!kGather || packed - checked < kBytesBetweenChecks) return;
    checked = packed;
    base::Interrupt::Check();
  };
  if (!axes_.empty() && nbytes_ >= RunCopier::kLeastTotal && run_ >= RunCopier::kLeastRun) {
    RunCopier copier;
    return ForEachRun([&](std::int64_t offset, std::uint64_t size) {
      copier.Add(kGather ? packed : tensor + offset, kGather ? tensor + offset : packed, size);
      advance(size);
    });
  }
  if (axes_.empty() || axes_.front().paged) {
    return ForEachRun([&](std::int64_t offset, std::uint64_t size) {
      CopyRun<kGather>(tensor + offset, packed, size);
      advance(size);
    });
  }
  const auto copy_row = RowCopier<kGather>(run_);
  const Axis& inner = axes_.front();
  const std::int64_t most = kBytesBetweenChecks / static_cast<std::int64_t>(run_) + 1;
  ForEachRow(axes_.size(), 0, [&](std::int64_t row) {
    for (std::int64_t first = 0; first < inner.count; first += most) {
      const Axis piece{std::min(most, inner.count - first), inner.step};
      copy_row(piece, run_, tensor + row + first * inner.step, packed);
      advance(piece.count * run_);
    }
  });
}

void Geometry::Gather(const void* tensor, std::byte* packed) const {
  CopyRuns<true>(static_cast<std::byte*>(const_cast<void*>(tensor)), packed);
}

void Geometry::Scatter(const std::byte* packed, void* tensor) const {
  CopyRuns<false>(static_cast<std::byte*>(tensor), const_cast<std::byte*>(packed));
}

}  // namespace tensorferry::device
