#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/input_file.h"
#include "formats/contents.h"
#include "tensorferry/message.h"

namespace tensorferry::demo {

// One of the demo's messages: a file, or generated tensors when no files are given. Sender and
// receiver each make their own.
class Cargo {
 public:
  // One for each message.
  static std::vector<std::string> Labels(const std::vector<std::string>& files);

  Cargo(const std::vector<std::string>& files, std::size_t index);

  const formats::Contents& contents() const { return file_ ? file_->contents() : generated_; }

  // Throws Corrupt unless `message` is the same in every name, dtype, shape and byte.
  void Verify(const Message& message) const;

 private:
  std::optional<cli::InputFile> file_;
  formats::Contents generated_;
};

}  // namespace tensorferry::demo
