#pragma once

#include <cerrno>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "io/fd.h"

// System calls whose failure ends the work at hand.
namespace tensorferry::cli {

// Throws "cannot <action> '<path>': <errno>" unless `succeeded`: as Exhausted where the cause is a
// lack of room, and otherwise as InvalidArgument.
void Require(bool succeeded, std::string_view action, std::string_view path = {});

io::Fd OpenFile(const std::string& path, int flags);

void WriteAll(const io::Fd& fd, std::span<const std::byte> bytes, std::string_view path);

// A fresh directory under `parent` for this user alone, removed with its contents.
class ScratchDir {
 public:
  explicit ScratchDir(const std::string& parent);
  ~ScratchDir();
  ScratchDir(const ScratchDir&) = delete;
  ScratchDir& operator=(const ScratchDir&) = delete;

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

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
