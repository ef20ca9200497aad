#include "device/run_copier.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace tensorferry::device {

RunCopier::~RunCopier() {
  CopyPending(from_);
#ifdef __SSE2__
  _mm_sfence();
#endif
}

void RunCopier::Add(std::byte* to, const std::byte* from, std::size_t size) {
  CopyPending(from);
  to_ = to;
  from_ = from;
  size_ = size;
}

void RunCopier::CopyPending([[maybe_unused]] const std::byte* next) const {
  if (size_ == 0) return;
  std::size_t done = 0;
#ifdef __SSE2__
  constexpr std::size_t kLine = 64;
  const std::size_t ahead = std::min<std::size_t>(size_, 2048);
  done = std::min(size_, -reinterpret_cast<std::uintptr_t>(to_) % kLine);
  std::memcpy(to_, from_, done);
  for (; done + kLine <= size_; done += kLine) {
    __builtin_prefetch(done + ahead < size_ ? from_ + done + ahead : next + (done + ahead - size_));
    const auto* const in = reinterpret_cast<const __m128i*>(from_ + done);
    auto* const out = reinterpret_cast<__m128i*>(to_ + done);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) _mm_stream_si128(out + i, _mm_loadu_si128(in + i));
  }
#endif
  std::memcpy(to_ + done, from_ + done, size_ - done);
}

}  // namespace tensorferry::device
