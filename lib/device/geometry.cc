#include "device/geometry.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/interrupt.h"
#include "device/run_copier.h"

namespace tensorferry::device {
namespace {

constexpr std::uint64_t kBytesBetweenChecks = 1 << 20;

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

template <typename VisitRow>
void Geometry::ForEachRow(std::int64_t first, std::int64_t last, const VisitRow& visit) const {
  // Each axis but the paged one at least doubles the size, which fits 64 bits.
  std::array<std::int64_t, 65> places{};
  std::int64_t rest = first;
  for (std::size_t i = 0; i < axes_.size(); ++i) {
    places[i] = rest % axes_[i].count;
    rest /= axes_[i].count;
  }
  while (first < last) {
    std::int64_t row = 0;
    for (std::size_t i = 1; i < axes_.size(); ++i) row += Place(axes_[i], places[i]);
    const std::int64_t begin = std::exchange(places[0], 0);
    const std::int64_t end = std::min(axes_[0].count, begin + last - first);
    visit(row, begin, end);
    first += end - begin;
    for (std::size_t i = 1; i < axes_.size() && ++places[i] == axes_[i].count; ++i) places[i] = 0;
  }
}

template <typename VisitRun>
void Geometry::VisitRuns(PackedRange range, const VisitRun& visit) const {
  if (range.size() == 0) return;
  if (axes_.empty()) return visit(static_cast<std::int64_t>(range.begin), range.size());
  const Axis& inner = axes_.front();
  const bool merges = MergesPages();
  std::uint64_t skipped = range.begin % run_;
  std::uint64_t left = range.size();
  const auto visit_row = [&](std::int64_t row, std::int64_t begin, std::int64_t last) {
    for (std::int64_t end = begin + 1; begin < last; begin = end++) {
      while (merges && end < last && pages_[end] == pages_[end - 1] + 1) ++end;
      const std::uint64_t size = std::min(left, (end - begin) * run_ - skipped);
      visit(row + Place(inner, begin) + static_cast<std::int64_t>(skipped), size);
      skipped = 0;
      left -= size;
    }
  };
  ForEachRow(range.begin / run_, (range.end + run_ - 1) / run_, visit_row);
}

void Geometry::ForEachRun(PackedRange range, const Visit& visit) const { VisitRuns(range, visit); }

std::uint64_t Geometry::CountRuns() const {
  if (nbytes_ == 0) return 0;
  if (axes_.empty() || !MergesPages()) return nbytes_ / run_;
  std::uint64_t in_a_row = 1;
  for (std::size_t i = 1; i < pages_.size(); ++i) in_a_row += pages_[i] != pages_[i - 1] + 1;
  return nbytes_ / run_ / pages_.size() * in_a_row;
}

template <bool kGather>
void Geometry::CopyRuns(std::byte* tensor, std::byte* packed, PackedRange range,
                        RunCopier* past_caches) const {
  packed += range.begin;
  if (run_ < RunCopier::kLeastRun) past_caches = nullptr;
  const auto copy_run = [&](std::int64_t offset, std::uint64_t size) {
    if (past_caches == nullptr) {
      CopyRun<kGather>(tensor + offset, packed, size);
    } else {
      past_caches->Add(kGather ? packed : tensor + offset, kGather ? tensor + offset : packed,
                       size);
    }
    packed += size;
  };
  if (axes_.empty() || axes_.front().paged || run_ >= RunCopier::kLeastRun ||
      range.size() < 2 * run_) {
    return VisitRuns(range, copy_run);
  }
  const std::uint64_t first = (range.begin + run_ - 1) / run_;
  const std::uint64_t last = range.end / run_;
  const auto copy_row = RowCopier<kGather>(run_);
  const std::int64_t step = axes_.front().step;
  VisitRuns({range.begin, first * run_}, copy_run);
  ForEachRow(first, last, [&](std::int64_t row, std::int64_t begin, std::int64_t end) {
    copy_row({end - begin, step}, run_, tensor + row + begin * step, packed);
    packed += (end - begin) * run_;
  });
  VisitRuns({last * run_, range.end}, copy_run);
}

void Geometry::Gather(const void* tensor, std::byte* packed, PackedRange range,
                      RunCopier* past_caches) const {
  CopyRuns<true>(static_cast<std::byte*>(const_cast<void*>(tensor)), packed, range, past_caches);
}

void Geometry::Scatter(const std::byte* packed, void* tensor, PackedRange range,
                       RunCopier* past_caches) const {
  CopyRuns<false>(static_cast<std::byte*>(tensor), const_cast<std::byte*>(packed), range,
                  past_caches);
}

void Geometry::Gather(const void* tensor, std::byte* packed) const {
  RunCopier past_caches;
  for (std::uint64_t done = 0; done < nbytes_; done += kBytesBetweenChecks) {
    if (done > 0) base::Interrupt::Check();
    Gather(tensor, packed, {done, std::min(nbytes_, done + kBytesBetweenChecks)},
           nbytes_ >= RunCopier::kLeastTotal ? &past_caches : nullptr);
  }
}

void Geometry::Scatter(const std::byte* packed, void* tensor) const {
  RunCopier past_caches;
  const bool has_many_runs = !axes_.empty() && nbytes_ >= RunCopier::kLeastTotal;
  Scatter(packed, tensor, whole(), has_many_runs ? &past_caches : nullptr);
}

}  // namespace tensorferry::device
