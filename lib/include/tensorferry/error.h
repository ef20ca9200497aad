#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "tensorferry/export.h"

namespace tensorferry {

// The numbers travel between peers and never change.
enum class TENSORFERRY_API ErrorCode : std::uint8_t {
  kConfig = 1,           // A setting is wrong, or does not fit this machine.
  kInvalidArgument = 2,  // The call can never succeed as made.
  kTimeout = 3,          // The wait ended. A send that times out has sent nothing.
  kPeerLost = 4,         // The peer died, closed or fell silent. The outcome is unknown.
  kExhausted = 5,        // No room, within the limits and the time allowed.
  kExpired = 6,          // A message or ticket ended before it was read.
  kCancelled = 7,        // The request was cancelled.
  kCorrupt = 8,          // What arrived is malformed, or fails its checksum.
  kClosed = 9,           // The endpoint is closed, or belongs to the parent process.
  kDevice = 10,          // A call to CUDA failed. This one never travels.
};

// "peer_lost" for kPeerLost, and so on: the `code` label of errors_total.
TENSORFERRY_API std::string_view ToString(ErrorCode code);

// The base of everything that the library throws, apart from std::bad_alloc.
class TENSORFERRY_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  ErrorCode code() const { return code_; }

  // Throws a copy of this error as the class below that matches its code.
  [[noreturn]] void Raise() const;

 private:
  ErrorCode code_;
};

template <ErrorCode kCode>
class TENSORFERRY_API ErrorOf : public Error {
 public:
  explicit ErrorOf(const std::string& message) : Error(kCode, message) {}
};

using ConfigError = ErrorOf<ErrorCode::kConfig>;
using InvalidArgument = ErrorOf<ErrorCode::kInvalidArgument>;
using Timeout = ErrorOf<ErrorCode::kTimeout>;
using PeerLost = ErrorOf<ErrorCode::kPeerLost>;
using Exhausted = ErrorOf<ErrorCode::kExhausted>;
using Expired = ErrorOf<ErrorCode::kExpired>;
using Cancelled = ErrorOf<ErrorCode::kCancelled>;
using Corrupt = ErrorOf<ErrorCode::kCorrupt>;
using Closed = ErrorOf<ErrorCode::kClosed>;
using DeviceError = ErrorOf<ErrorCode::kDevice>;

}  // namespace tensorferry
