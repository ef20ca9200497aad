#pragma once

#include <cstdint>

#include "tensorferry/tensor.h"

// The memory layout of DLPack 1.x. Debian's dlpack.h is too old to have it.
namespace tensorferry::python::dlpack {

inline constexpr std::int32_t kCpu = 1, kCuda = 2, kCudaHost = 3, kRocmHost = 11, kCudaManaged = 13;
inline constexpr std::uint64_t kReadOnly = 1, kIsCopy = 2, kSubBytePadded = 4;

static_assert(sizeof(DType) == 4);

struct Tensor {
  void* data = nullptr;
  std::int32_t device_type = kCpu;
  std::int32_t device_id = 0;
  std::int32_t rank = 0;
  DType dtype;
  std::int64_t* shape = nullptr;
  std::int64_t* strides = nullptr;
  std::uint64_t byte_offset = 0;
};

struct Legacy {
  static constexpr const char* kCapsule = "dltensor";

  Tensor tensor;
  void* context = nullptr;
  void (*deleter)(Legacy*) = nullptr;
};

struct Versioned {
  static constexpr const char* kCapsule = "dltensor_versioned";

  std::uint32_t major_version = 1;
  std::uint32_t minor_version = 1;
  void* context = nullptr;
  void (*deleter)(Versioned*) = nullptr;
  std::uint64_t flags = 0;
  Tensor tensor;
};

}  // namespace tensorferry::python::dlpack
