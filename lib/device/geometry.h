#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "tensorferry/tensor.h"

namespace tensorferry::device {

// How a TensorRef or a TensorOut lies in memory. It owns nothing.
struct View {
  template <typename Tensor>
  static View Of(const Tensor& tensor) {
    return {tensor.name,  tensor.data,    tensor.dtype,
            tensor.shape, tensor.strides, tensor.pages ? &*tensor.pages : nullptr};
  }

  // The shape of what is moved: with pages, only those. Throws InvalidArgument for a wrong axis.
  std::vector<std::int64_t> PackedShape() const;

  // Each throws InvalidArgument, naming the tensor. A target's elements must not overlap.
  void CheckAsSource() const;
  void CheckAsTarget() const;

  // Whether what is moved is one run, in row-major order.
  bool IsDense() const;
  // Whether both move the same bytes in the same order. Both must have been checked.
  bool IsSameMemory(const View& other) const;

  std::string_view name;
  const void* data = nullptr;
  DType dtype;
  std::span<const std::int64_t> shape;
  std::span<const std::int64_t> strides;
  const PageList* pages = nullptr;
};

class RunCopier;

// Bytes [begin, end) of a tensor, as it is packed.
struct PackedRange {
  std::uint64_t size() const { return end - begin; }

  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

// The places of a checked View's bytes, in the order in which they are packed.
class Geometry {
 public:
  struct Axis {
    std::int64_t count = 1;
    std::int64_t step = 0;  // In bytes.
    bool paged = false;     // Place i is pages()[i] steps along.
  };

  explicit Geometry(const View& view);

  std::uint64_t nbytes() const { return nbytes_; }
  PackedRange whole() const { return {0, nbytes_}; }
  // The bytes that are always adjacent, and the axes around them, innermost first.
  std::uint64_t run() const { return run_; }
  const std::vector<Axis>& axes() const { return axes_; }
  const std::vector<std::int64_t>& pages() const { return pages_; }

  // The offsets of the first and the last byte in memory. Only if there are bytes.
  std::int64_t lowest() const { return Reach(false); }
  std::int64_t highest() const { return Reach(true) + static_cast<std::int64_t>(run_) - 1; }

  // Visits each run, with neighbouring pages merged into one.
  using Visit = std::function<void(std::int64_t offset, std::uint64_t size)>;
  void ForEachRun(PackedRange range, const Visit& visit) const;
  std::uint64_t CountRuns() const;

  // For host memory. A long Gather ends with Timeout if the thread is interrupted.
  void Gather(const void* tensor, std::byte* packed) const;
  void Scatter(const std::byte* packed, void* tensor) const;
  // The same for a part. `packed` is still the start of the whole. `past_caches` may be null.
  void Gather(const void* tensor, std::byte* packed, PackedRange range,
              RunCopier* past_caches) const;
  void Scatter(const std::byte* packed, void* tensor, PackedRange range,
               RunCopier* past_caches) const;

 private:
  std::int64_t Place(const Axis& axis, std::int64_t index) const {
    return (axis.paged ? pages_[index] : index) * axis.step;
  }
  std::int64_t Reach(bool upwards) const;
  bool MergesPages() const;
  // Goes through the runs [first, last) a pass along the innermost axis at a time. `visit` gets the
  // offset of the pass, and the places on that axis to begin and end at.
  template <typename VisitRow>
  void ForEachRow(std::int64_t first, std::int64_t last, const VisitRow& visit) const;
  template <typename VisitRun>
  void VisitRuns(PackedRange range, const VisitRun& visit) const;
  template <bool kGather>
  void CopyRuns(std::byte* tensor, std::byte* packed, PackedRange range,
                RunCopier* past_caches) const;

  std::uint64_t nbytes_ = 0;
  std::uint64_t run_ = 0;
  std::vector<Axis> axes_;
  std::vector<std::int64_t> pages_;
};

}  // namespace tensorferry::device
