#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cli/input_file.h"
#include "formats/contents.h"
#include "tensorferry/message.h"

namespace tensorferry::diagnostics::demo {

// The demo's messages, one at a time: files, or generated tensors when no files are given. Sender
// and receiver each load their own.
class MessageSource {
 public:
  // One for each message.
  static std::vector<std::string> Labels(const std::vector<std::string>& files);

  explicit MessageSource(std::vector<std::string> files) : files_(std::move(files)) {}

  void Load(std::size_t index);

  const formats::Contents& contents() const { return file_ ? file_->contents() : generated_; }

  // Throws Corrupt unless `message` is the same in every name, dtype, shape and byte.
  void Verify(const Message& message) const;

 private:
  std::vector<std::string> files_;
  std::optional<std::size_t> loaded_;
  std::optional<cli::InputFile> file_;
  formats::Contents generated_;
};

}  // namespace tensorferry::diagnostics::demo
