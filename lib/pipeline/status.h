#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace tensorferry::pipeline {

// How a request ended. The numbers are gRPC's.
enum class Code : std::uint8_t {
  kOk = 0,
  kCancelled = 1,
  kInvalidArgument = 3,
  kDeadlineExceeded = 4,
  kNotFound = 5,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kUnimplemented = 12,
  kInternal = 13,
  kUnavailable = 14,
  kDataLoss = 15,
  kUnauthenticated = 16,
};

// "RESOURCE_EXHAUSTED" and so on.
std::string_view NameOf(Code code);
// The code for a number that a peer sent. An unknown number, or 0, gives kInternal.
Code FailureCode(std::uint32_t number);

class Failure : public std::runtime_error {
 public:
  Failure(Code code, const std::string& text) : std::runtime_error(text), code_(code) {}

  // Converts whatever a handler or the endpoint threw.
  static Failure Of(const std::exception& error);

  Code code() const { return code_; }

 private:
  Code code_;
};

}  // namespace tensorferry::pipeline
