#pragma once

#include <string>

namespace tensorferry::diagnostics {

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

}  // namespace tensorferry::diagnostics
