#include "tensorferry/error.h"

namespace tensorferry {

std::string_view ToString(ErrorCode code) {
  switch (code) {
    case ErrorCode::kConfig:
      return "config";
    case ErrorCode::kInvalidArgument:
      return "invalid_argument";
    case ErrorCode::kTimeout:
      return "timeout";
    case ErrorCode::kPeerLost:
      return "peer_lost";
    case ErrorCode::kExhausted:
      return "exhausted";
    case ErrorCode::kExpired:
      return "expired";
    case ErrorCode::kCancelled:
      return "cancelled";
    case ErrorCode::kCorrupt:
      return "corrupt";
    case ErrorCode::kClosed:
      return "closed";
    case ErrorCode::kDevice:
      return "device";
  }
  return "unknown";
}

void Error::Raise() const {
  switch (code_) {
    case ErrorCode::kConfig:
      throw ConfigError(what());
    case ErrorCode::kInvalidArgument:
      throw InvalidArgument(what());
    case ErrorCode::kTimeout:
      throw Timeout(what());
    case ErrorCode::kPeerLost:
      throw PeerLost(what());
    case ErrorCode::kExhausted:
      throw Exhausted(what());
    case ErrorCode::kExpired:
      throw Expired(what());
    case ErrorCode::kCancelled:
      throw Cancelled(what());
    case ErrorCode::kCorrupt:
      throw Corrupt(what());
    case ErrorCode::kClosed:
      throw Closed(what());
    case ErrorCode::kDevice:
      throw DeviceError(what());
  }
  throw Error(code_, what());
}

}  // namespace tensorferry
