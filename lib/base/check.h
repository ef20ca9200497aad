#pragma once

namespace tensorferry::base {
[[noreturn]] void CheckFailed(const char* condition, const char* file, int line);
}  // namespace tensorferry::base

// Aborts if one of our own invariants fails, in every build type, rather than deliver wrong bytes.
// Never use it on what a caller or a peer supplies.
#define TF_CHECK(condition)           \
  ((condition) ? static_cast<void>(0) \
               : ::tensorferry::base::CheckFailed(#condition, __FILE__, __LINE__))
