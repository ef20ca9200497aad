#include "diagnostics/common/scratch_dir.h"

#include <sys/stat.h>

#include <cstdlib>
#include <filesystem>

#include "cli/system.h"

namespace tensorferry::diagnostics {

ScratchDir::ScratchDir(const std::string& parent) : path_(parent + "/tensorferry-scratch-XXXXXX") {
  cli::Require(::mkdtemp(path_.data()) != nullptr, "make a directory in", parent);
  ::chmod(path_.c_str(), S_IRWXU);  // Whatever the umask.
}

ScratchDir::~ScratchDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace tensorferry::diagnostics
