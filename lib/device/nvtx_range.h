#pragma once

#include <cstdint>

namespace tensorferry::device {

// A span of time that Nsight Systems shows under this name. It may end on another thread. Without a
// profiler it costs a test of a pointer.
class NvtxRange {
 public:
  explicit NvtxRange(const char* name);
  ~NvtxRange();
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;

 private:
  [[maybe_unused]] std::uint64_t id_ = 0;
};

}  // namespace tensorferry::device
