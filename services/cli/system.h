#pragma once

#include <cerrno>
#include <cstddef>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "io/fd.h"

// System calls that throw when they fail.
namespace tensorferry::cli {

// A child process ended early or failed. It has said why on standard error, if it could.
class ProcessFailed : public std::runtime_error {
 public:
  ProcessFailed(const std::string& message, int status)
      : std::runtime_error(message), status_(status) {}

  // The status that this program should exit with.
  int status() const { return status_; }

 private:
  int status_;
};

// Throws "cannot <action> '<path>': <errno>" unless `succeeded`: as Exhausted where the cause is a
// lack of room, and otherwise as InvalidArgument.
void Require(bool succeeded, std::string_view action, std::string_view path = {});

io::Fd OpenFile(const std::string& path, int flags);

void WriteAll(const io::Fd& fd, std::span<const std::byte> bytes, std::string_view path);

// A shared mapping of the start of a file.
class Mapping {
 public:
  Mapping(const io::Fd& fd, std::size_t size, int protection, std::string_view path);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
};

}  // namespace tensorferry::cli
