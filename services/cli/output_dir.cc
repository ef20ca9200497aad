#include "cli/output_dir.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdio>

#include "base/random.h"
#include "base/text.h"
#include "cli/system.h"

namespace tensorferry::cli {
namespace {

constexpr std::string_view kExtension = ".safetensors";

// A file with no name yet, which therefore goes with its process. Where the file system has no such
// thing, it has a hidden name.
class Draft {
 public:
  explicit Draft(const std::filesystem::path& directory)
      : fd_(io::Fd::Open(
            [&] { return ::open(directory.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666); })) {
    if (fd_) return;
    Require(errno == EOPNOTSUPP || errno == EISDIR, "write in", directory.native());
    hidden_name_ = directory / fmt::format(".tensorferry-{:x}.part", base::RandomId());
    fd_ = OpenFile(hidden_name_, O_WRONLY | O_CREAT | O_EXCL);
  }
  ~Draft() {
    if (!hidden_name_.empty()) ::unlink(hidden_name_.c_str());
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  const io::Fd& fd() const { return fd_; }

  // False if `path` is taken.
  bool Publish(const std::string& path) const {
    const bool nameless = hidden_name_.empty();
    const std::string from = nameless ? fmt::format("/proc/self/fd/{}", fd_.get()) : hidden_name_;
    // NFS has links but no exclusive rename, and FAT the reverse.
    if (::linkat(AT_FDCWD, from.c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW) == 0 ||
        (!nameless && errno != EEXIST &&
         ::renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, path.c_str(), RENAME_NOREPLACE) == 0)) {
      return true;
    }
    Require(errno == EEXIST, "create", path);
    return false;
  }

 private:
  io::Fd fd_;
  std::string hidden_name_;
};

// 0 unless `name` is one of ours.
std::uint64_t NumberOf(const std::string& name) {
  std::uint32_t number = 0;
  return std::from_chars(name.data(), name.data() + name.size(), number).ptr == kExtension ? number
                                                                                           : 0;
}

// Each new directory is one that its owner can write in, whatever the umask.
void MakeDirectories(const std::filesystem::path& path) {
  std::filesystem::path prefix;
  for (const auto& part : path) {
    prefix /= part;
    std::error_code error;
    if (std::filesystem::create_directory(prefix, error)) {
      std::filesystem::permissions(prefix, std::filesystem::perms::owner_all,
                                   std::filesystem::perm_options::add, error);
    }
    errno = error.value() == EEXIST ? ENOTDIR : error.value();
    Require(!error, "make the directory", path.native());
  }
}

}  // namespace

OutputDir::OutputDir(std::filesystem::path path) : path_(std::move(path)) {
  MakeDirectories(path_);
  const Draft probe(path_);
  for (const auto& entry : std::filesystem::directory_iterator(path_)) {
    last_ = std::max(last_, NumberOf(entry.path().filename()));
  }
}

std::string OutputDir::Add(std::span<const formats::Bytes> parts) {
  const auto next_path = [this] { return path_ / fmt::format("{:06}{}", last_ + 1, kExtension); };
  const Draft draft(path_);
  std::string path = next_path();
  for (const formats::Bytes part : parts) WriteAll(draft.fd(), part, path);
  // Some file systems only now find that they are full.
  Require(::fdatasync(draft.fd().get()) == 0, "write", path);
  for (++last_; !draft.Publish(path); ++last_) path = next_path();
  return path;
}

}  // namespace tensorferry::cli
