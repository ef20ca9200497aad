#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorferry/config.h"
#include "tensorferry/export.h"

namespace tensorferry {

// An element type, as DLPack describes it. Any code is carried; none is interpreted.
struct DType {
  std::uint8_t code = 1;
  std::uint8_t bits = 8;
  std::uint16_t lanes = 1;

  friend bool operator==(DType, DType) = default;
};

inline constexpr DType kInt8{0, 8}, kInt16{0, 16}, kInt32{0, 32}, kInt64{0, 64};
inline constexpr DType kUInt8{1, 8}, kUInt16{1, 16}, kUInt32{1, 32}, kUInt64{1, 64};
inline constexpr DType kFloat16{2, 16}, kFloat32{2, 32}, kFloat64{2, 64}, kBFloat16{4, 16};
inline constexpr DType kComplex64{5, 64}, kComplex128{5, 128}, kBool{6, 8};
inline constexpr DType kFloat8E4M3FN{10, 8}, kFloat8E5M2{12, 8}, kFloat4E2M1FNx2{17, 4, 2};

// "bfloat16", "float8_e4m3fn" and so on.
TENSORFERRY_API std::string ToString(DType dtype);

// The size of a dense tensor. Throws InvalidArgument for a negative extent, a dtype of no bits,
// or a size that overflows.
TENSORFERRY_API std::uint64_t ByteSize(DType dtype, std::span<const std::int64_t> shape);

namespace internal {
struct BufferState;
struct MessageBody;
struct Access;
}  // namespace internal

class Copy;

// A CUDA device, and the stream on it in whose order a tensor is used.
struct Device {
  int ordinal = 0;
  void* stream = nullptr;  // A CUstream or cudaStream_t. Null is the legacy default stream.
  std::shared_ptr<void> mark = nullptr;  // Set by MarkStream.
};

// `device`, fixed at the present end of its stream. A copy that is given the result, at any later
// time and on any thread, follows only the work queued so far. Later work on the stream never waits
// for that copy, so wait for the Copy before you use its target.
TENSORFERRY_API Device MarkStream(const Device& device);

// Some places along one axis of a tensor, such as the blocks of a paged KV cache, in any order.
struct PageList {
  std::vector<std::int64_t> indices = {};
  int axis = 0;
};

// A tensor to send, in the caller's memory.
struct TensorRef {
  std::string name = {};
  const void* data = nullptr;
  DType dtype = {};
  std::vector<std::int64_t> shape = {};    // Empty: a 0-d tensor.
  std::vector<std::int64_t> strides = {};  // In elements, of any sign. Empty: dense, row-major.
  std::shared_ptr<const void> owner = {};  // Held for as long as `data` is being read.
  std::shared_ptr<internal::BufferState> buffer = {};  // Set by Buffer::Ref.
  std::optional<Device> device = {};                   // Unset: host memory.
  std::optional<PageList> pages = {};  // If set, the message holds only these, in this order.
};

// A tensor to copy into, in the caller's memory. The fields are as in TensorRef.
struct TensorOut {
  std::string name = {};
  void* data = nullptr;
  DType dtype = {};
  std::vector<std::int64_t> shape = {};
  std::vector<std::int64_t> strides = {};
  std::shared_ptr<const void> owner = {};  // Held for as long as `data` is being written.
  std::optional<Device> device = {};
  std::optional<PageList> pages = {};  // If set, only these are written.
};

// A received tensor: dense, row-major and read in place. It keeps its message's bytes alive, even
// after the endpoint has closed and the sender has gone. On the path `gpu` those are in GPU memory:
// the first call that needs them on the host copies them there, and may throw DeviceError.
class TENSORFERRY_API Tensor {
 public:
  std::string_view name() const { return name_; }
  DType dtype() const { return dtype_; }
  std::span<const std::int64_t> shape() const {
    return sliced_shape_.empty() ? shape_ : std::span<const std::int64_t>(sliced_shape_);
  }
  std::uint64_t nbytes() const { return bytes_.size(); }
  std::span<const std::byte> bytes() const { return on_gpu_ ? HostBytes() : bytes_; }
  const void* data() const { return bytes().data(); }

  // Whether nobody else can read these bytes. If not, mutable_bytes throws InvalidArgument.
  bool writable() const;
  std::span<std::byte> mutable_bytes() const;

  // Rows [begin, end) of the first dimension, with no copy.
  Tensor Slice(std::int64_t begin, std::int64_t end) const;

  // Copies to `out`, which must be exactly nbytes() long.
  void CopyTo(std::span<std::byte> out) const;

  // Copies to a tensor of this dtype and shape, or scatters into pages that together have them. A
  // host target is written before it returns. To a GPU the copy follows the work already on the
  // target's stream, and later work there follows the copy. The call waits, by default without
  // limit, only if it runs out of bounce buffers. If it throws, part of the target may be written.
  Copy CopyTo(const TensorOut& out, std::optional<Duration> timeout = {}) const;

  // This tensor as a source, to send it on.
  TensorRef Ref() const;

 private:
  friend struct internal::Access;
  Tensor() = default;
  std::span<std::byte> HostBytes() const;

  std::shared_ptr<const internal::MessageBody> body_;
  std::string_view name_;
  DType dtype_;
  std::span<const std::int64_t> shape_;
  std::vector<std::int64_t> sliced_shape_;
  std::span<std::byte> bytes_;
  bool on_gpu_ = false;
};

// A tensor born in the arena, from Endpoint::Empty. Fill it, send it once, then leave it alone:
// a message of only Buffers is not copied, so the receiver reads this very memory.
class TENSORFERRY_API Buffer {
 public:
  DType dtype() const;
  std::span<const std::int64_t> shape() const;
  std::span<std::byte> bytes() const;
  void* data() const { return bytes().data(); }

  // This buffer as a source for Send or Put.
  TensorRef Ref(std::string name) const;

 private:
  friend struct internal::Access;
  Buffer() = default;

  std::shared_ptr<internal::BufferState> state_;
};

}  // namespace tensorferry
