#include "pipeline/status.h"

#include <array>
#include <new>

#include "tensorferry/error.h"

namespace tensorferry::pipeline {
namespace {

constexpr std::array<std::string_view, 17> kCodeNames = {"OK",
                                                         "CANCELLED",
                                                         "",
                                                         "INVALID_ARGUMENT",
                                                         "DEADLINE_EXCEEDED",
                                                         "NOT_FOUND",
                                                         "",
                                                         "",
                                                         "RESOURCE_EXHAUSTED",
                                                         "FAILED_PRECONDITION",
                                                         "",
                                                         "",
                                                         "UNIMPLEMENTED",
                                                         "INTERNAL",
                                                         "UNAVAILABLE",
                                                         "DATA_LOSS",
                                                         "UNAUTHENTICATED"};

Code CodeOf(ErrorCode code) {
  switch (code) {
    case ErrorCode::kInvalidArgument:
      return Code::kInvalidArgument;
    case ErrorCode::kExhausted:
      return Code::kResourceExhausted;
    case ErrorCode::kTimeout:
    case ErrorCode::kPeerLost:
    case ErrorCode::kExpired:
    case ErrorCode::kClosed:
      return Code::kUnavailable;
    case ErrorCode::kCorrupt:
      return Code::kDataLoss;
    default:
      return Code::kInternal;
  }
}

}  // namespace

std::string_view NameOf(Code code) { return kCodeNames.at(static_cast<std::size_t>(code)); }

Code FailureCode(std::uint32_t number) {
  const bool known = number > 0 && number < kCodeNames.size() && !kCodeNames.at(number).empty();
  return known ? static_cast<Code>(number) : Code::kInternal;
}

Failure Failure::Of(const std::exception& error) {
  if (const auto* failure = dynamic_cast<const Failure*>(&error)) return *failure;
  if (const auto* ours = dynamic_cast<const Error*>(&error))
    return {CodeOf(ours->code()), ours->what()};
  const bool no_memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
  return {no_memory ? Code::kResourceExhausted : Code::kInternal, error.what()};
}

}  // namespace tensorferry::pipeline
