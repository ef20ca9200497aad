#pragma once

#include <cstddef>

namespace tensorferry::device {

// Copies many runs that together are larger than the caches. memcpy sees only one small run at a
// time, and so reads every cache line that it is about to overwrite. This class bypasses the
// caches, as memcpy does for one large block, and reads ahead from one run into the next.
class RunCopier {
 public:
  static constexpr std::size_t kLeastTotal = 8 << 20;
  static constexpr std::size_t kLeastRun = 512;

  RunCopier() = default;
  // Every copy has been made when this returns.
  ~RunCopier();
  RunCopier(const RunCopier&) = delete;
  RunCopier& operator=(const RunCopier&) = delete;

  void Add(std::byte* to, const std::byte* from, std::size_t size);

 private:
  void CopyPending(const std::byte* next) const;

  std::byte* to_ = nullptr;
  const std::byte* from_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace tensorferry::device
