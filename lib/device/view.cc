// The checks on a caller's tensors.

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/text.h"
#include "device/geometry.h"
#include "tensorferry/error.h"

namespace tensorferry::device {
namespace {

[[noreturn]] void Refuse(const View& view, std::string_view why) {
  throw InvalidArgument(fmt::format("tensor {}: {}", base::Quote(view.name), why));
}

void CheckPageAxis(const View& view) {
  if (view.pages->axis >= 0 && view.pages->axis < std::ssize(view.shape)) return;
  Refuse(view, fmt::format("its pages lie along axis {}, and it has {} dimensions",
                           view.pages->axis, view.shape.size()));
}

void CheckPages(const View& view) {
  CheckPageAxis(view);
  const std::int64_t count = view.shape[view.pages->axis];
  for (const std::int64_t page : view.pages->indices) {
    if (page < 0 || page >= count)
      Refuse(view, fmt::format("page {} is not among its {}", page, count));
  }
}

// A KV cache has the same list for each layer, and a bitmap is much quicker than a sort.
std::optional<std::int64_t> FindRepeated(std::vector<std::int64_t> pages, std::int64_t count) {
  constexpr std::int64_t kMostBitsPerPage = 4096;
  if (count / kMostBitsPerPage > std::ssize(pages)) {
    std::ranges::sort(pages);
    const auto twice = std::ranges::adjacent_find(pages);
    return twice != pages.end() ? std::optional(*twice) : std::nullopt;
  }
  std::vector<bool> seen(count);
  for (const std::int64_t page : pages) {
    if (seen[page]) return page;
    seen[page] = true;
  }
  return std::nullopt;
}

bool HasElements(const View& view) {
  if (view.pages != nullptr && view.pages->indices.empty()) return false;
  return std::find(view.shape.begin(), view.shape.end(), 0) == view.shape.end();
}

void CheckReach(const View& view) {
  const std::int64_t element_bits = std::int64_t{view.dtype.bits} * view.dtype.lanes;
  if (element_bits % 8 != 0) Refuse(view, "elements that are not whole bytes must be dense");
  std::int64_t total = element_bits;
  for (std::size_t i = 0; i < view.shape.size(); ++i) {
    std::int64_t reach = 0;
    const bool overflows =
        view.strides.empty()
            ? __builtin_mul_overflow(total, view.shape[i], &total)
            : __builtin_mul_overflow(view.shape[i] - 1, view.strides[i], &reach) ||
                  __builtin_mul_overflow(reach, reach < 0 ? -element_bits : element_bits, &reach) ||
                  __builtin_add_overflow(total, reach, &total);
    if (overflows) Refuse(view, "its strides overflow 64 bits");
  }
}

}  // namespace

std::vector<std::int64_t> View::PackedShape() const {
  std::vector<std::int64_t> packed(shape.begin(), shape.end());
  if (pages == nullptr) return packed;
  CheckPageAxis(*this);
  packed[pages->axis] = std::ssize(pages->indices);
  return packed;
}

bool View::IsSameMemory(const View& other) const {
  if (data != other.data || pages != nullptr || other.pages != nullptr) return false;
  if (IsDense() && other.IsDense())
    return ByteSize(dtype, shape) == ByteSize(other.dtype, other.shape);
  return dtype == other.dtype && std::ranges::equal(shape, other.shape) &&
         std::ranges::equal(strides, other.strides);
}

bool View::IsDense() const {
  std::int64_t expected = 1;
  for (std::size_t i = strides.size(); i-- > 0;) {
    if (shape[i] != 1 && strides[i] != expected) return false;
    if (__builtin_mul_overflow(expected, shape[i], &expected)) return false;
  }
  return pages == nullptr;
}

void View::CheckAsSource() const {
  if (!strides.empty() && strides.size() != shape.size()) {
    Refuse(*this, fmt::format("it has {} strides for {} dimensions", strides.size(), shape.size()));
  }
  if (pages != nullptr) CheckPages(*this);
  if (!HasElements(*this)) return;
  if (data == nullptr) Refuse(*this, "its data is a null pointer");
  if (!IsDense()) CheckReach(*this);
}

void View::CheckAsTarget() const {
  CheckAsSource();
  if (!HasElements(*this)) return;
  if (pages != nullptr) {
    if (const auto twice = FindRepeated(pages->indices, shape[pages->axis]))
      Refuse(*this, fmt::format("page {} is a target twice", *twice));
  }
  // Each axis must step over all that the finer ones span.
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t i = 0; i < strides.size(); ++i) {
    if (shape[i] > 1) axes.emplace_back(std::abs(strides[i]), shape[i]);
  }
  std::sort(axes.begin(), axes.end());
  std::int64_t span = 1;
  for (const auto& [stride, count] : axes) {
    if (stride < span) Refuse(*this, "its strides make elements of the target overlap");
    span += stride * (count - 1);
  }
}

}  // namespace tensorferry::device
