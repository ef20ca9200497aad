#include "io/run_dir.h"

#include <dirent.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <filesystem>
#include <string_view>
#include <thread>

#include "base/clock.h"
#include "base/text.h"
#include "tensorferry/error.h"

namespace tensorferry::io {
namespace {

constexpr std::string_view kLockSuffix = ".lock";

// An owner locks two bytes and a sweeper only the first, so the second tells them apart.
constexpr off_t kSweeperBytes = 1;
constexpr off_t kOwnerBytes = 2;

std::string LockFile(const std::string& stem) { return stem + std::string(kLockSuffix); }

bool TryLock(const Fd& file, off_t bytes) {
  struct flock range = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = 0, .l_len = bytes};
  return ::fcntl(file.get(), F_OFD_SETLK, &range) == 0;
}

bool HasOwner(const Fd& file) {
  struct flock range = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = 1, .l_len = 1};
  return ::fcntl(file.get(), F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK;
}

bool MakeEmptyFile(const Fd& dir, const std::string& file) {
  return ::mknodat(dir.get(), file.c_str(), S_IFREG | S_IRUSR | S_IWUSR, 0) == 0;
}

// Another user's link could lead us to a directory of their choosing, now or later.
void RefuseForeignLinks(const std::filesystem::path& path, int depth = 0) {
  constexpr int kMostLinks = 40;
  std::filesystem::path prefix;
  for (const auto& part : path) {
    prefix /= part;
    struct stat info {};
    if (::lstat(prefix.c_str(), &info) != 0) return;
    if (!S_ISLNK(info.st_mode)) continue;
    if (info.st_uid != ::geteuid() && info.st_uid != 0) {
      throw ConfigError(
          fmt::format("run_dir is behind {}, a symbolic link that belongs to user {}. "
                      "Remove the link, or set another run_dir",
                      base::Quote(prefix.native()), info.st_uid));
    }
    std::error_code error;
    const auto target = std::filesystem::read_symlink(prefix, error);
    if (!error && depth < kMostLinks) RefuseForeignLinks(prefix.parent_path() / target, depth + 1);
  }
}

void RequirePrivate(const Fd& dir, const std::string& path) {
  struct stat info {};
  if (::fstat(dir.get(), &info) != 0 || info.st_uid != ::geteuid()) {
    throw ConfigError(
        fmt::format("run_dir {} belongs to user {}, and this is user {}. Run its "
                    "endpoints as one user, or set another run_dir",
                    base::Quote(path), info.st_uid, ::geteuid()));
  }
  if ((info.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    throw ConfigError(
        fmt::format("run_dir {} has mode {:04o}, which lets other users in. Run "
                    "chmod 700 on it, or name a new directory inside it",
                    base::Quote(path), info.st_mode & 07777U));
  }
  // A umask such as 0277 takes the owner's own rights, here and from each file inside.
  if ((info.st_mode & S_IRWXU) != S_IRWXU) ::fchmod(dir.get(), S_IRWXU);
}

}  // namespace

RunDir::RunDir(const Config& config) : is_default_(config.run_dir.empty()) {
  std::error_code ignored;
  path_ = std::filesystem::absolute(
      is_default_ ? fmt::format("{}/tensorferry-{}", config.shm_dir, ::geteuid()) : config.run_dir,
      ignored);
  fd_ = Open();
}

Fd RunDir::Open() const {
  RefuseForeignLinks(path_);
  Fd dir;
  if (::mkdir(path_.c_str(), S_IRWXU) == 0 || errno == EEXIST) {
    dir = Fd::Open([&] { return ::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC); });
  }
  if (!dir) {
    const int error = errno;
    throw ConfigError(fmt::format("cannot use {} as run_dir{}: {}", base::Quote(path_),
                                  is_default_ ? ", which lies in shm_dir" : "",
                                  base::FormatErrno(error)));
  }
  RefuseForeignLinks(path_);  // One may have appeared since the first look.
  RequirePrivate(dir, path_);
  return dir;
}

bool RunDir::IsDeleted() const {
  struct stat held {};
  struct stat named {};
  if (::stat(path_.c_str(), &named) != 0) return errno == ENOENT;
  return ::fstat(fd_.get(), &held) == 0 &&
         (held.st_dev != named.st_dev || held.st_ino != named.st_ino);
}

void RunDir::Reopen() { ::dup3(Open().get(), fd_.get(), O_CLOEXEC); }

std::string RunDir::SocketPath(const std::string& file) const {
  std::string direct = path_ + "/" + file;
  if (direct.size() < sizeof(sockaddr_un::sun_path)) return direct;
  return fmt::format("/proc/self/fd/{}/{}", fd_.get(), file);
}

std::optional<RunDir::Lease> RunDir::Acquire(const std::string& stem) const {
  std::optional<Fd> lock = Lock(stem, std::chrono::seconds(5));
  if (!lock) return std::nullopt;
  return Lease(*this, stem, std::move(*lock));
}

std::optional<Fd> RunDir::Lock(const std::string& stem, Duration timeout) const {
  const base::Time deadline = base::Clock::now() + timeout;
  do {
    Fd lock = OpenLock(stem, O_CREAT);
    if (!lock) {
      const int error = errno;
      throw ConfigError(fmt::format("cannot make a lock file in run_dir {}: {}", base::Quote(path_),
                                    base::FormatErrno(error)));
    }
    ::fchmod(lock.get(), S_IRUSR | S_IWUSR);
    if (TryLock(lock, kOwnerBytes)) {
      if (!IsCurrent(stem, lock)) continue;
      RemoveFiles(stem, false);
      return lock;
    }
    if (HasOwner(lock)) return std::nullopt;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));  // A sweeper has it.
  } while (base::Clock::now() < deadline);
  throw ConfigError(
      fmt::format("cannot lock {} in run_dir {}: a stopped process holds it, or the "
                  "file system has no locks",
                  LockFile(stem), base::Quote(path_)));
}

bool RunDir::IsLive(const std::string& stem) const {
  const Fd lock = OpenLock(stem, 0);
  return lock ? HasOwner(lock) : errno != ENOENT;
}

void RunDir::Sweep() const {
  for (const std::string& file : List()) {
    // Only our own kind of name: the directory may hold its user's other files.
    if (!file.starts_with(kStemPrefix) || !file.ends_with(kLockSuffix)) continue;
    const std::string stem = file.substr(0, file.size() - kLockSuffix.size());
    const Fd lock = OpenLock(stem, 0);
    if (lock && TryLock(lock, kSweeperBytes) && IsCurrent(stem, lock)) RemoveFiles(stem, true);
  }
}

std::vector<std::string> RunDir::List() const {
  std::vector<std::string> files;
  const int own = ::openat(fd_.get(), ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  DIR* stream = own < 0 ? nullptr : ::fdopendir(own);
  if (stream == nullptr) {
    if (own >= 0) ::close(own);
    return files;
  }
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the stream is this thread's own.
  while (const dirent* entry = ::readdir(stream)) {
    if (entry->d_name[0] != '.') files.emplace_back(entry->d_name);
  }
  ::closedir(stream);
  return files;
}

bool RunDir::Lacks(const std::string& file) const {
  struct stat status {};
  return ::fstatat(fd_.get(), file.c_str(), &status, AT_SYMLINK_NOFOLLOW) != 0 && errno == ENOENT;
}

bool RunDir::PutMarker(const std::string& file, const std::string& old) const {
  const base::MutexLock lock(markers_mutex_);
  const bool renamed =
      !old.empty() && ::renameat(fd_.get(), old.c_str(), fd_.get(), file.c_str()) == 0;
  // A deleted directory takes no files, so RestoreMarkers makes this one later.
  if (!renamed && !MakeEmptyFile(fd_, file) && errno != ENOENT) return false;
  if (!renamed && !old.empty() && old != file) ::unlinkat(fd_.get(), old.c_str(), 0);
  markers_.erase(old);
  markers_.insert(file);
  return true;
}

void RunDir::RemoveMarker(const std::string& file) const {
  const base::MutexLock lock(markers_mutex_);
  markers_.erase(file);
  ::unlinkat(fd_.get(), file.c_str(), 0);
}

void RunDir::RestoreMarkers() const {
  const base::MutexLock lock(markers_mutex_);
  for (const std::string& file : markers_) MakeEmptyFile(fd_, file);
}

Fd RunDir::OpenLock(const std::string& stem, int flags) const {
  const std::string file = LockFile(stem);
  return Fd::Open([&] {
    return ::openat(fd_.get(), file.c_str(), flags | O_RDWR | O_CLOEXEC | O_NOFOLLOW, 0600);
  });
}

// The file may have been removed between our opening it and locking it.
bool RunDir::IsCurrent(const std::string& stem, const Fd& lock) const {
  struct stat held {};
  struct stat named {};
  return ::fstat(lock.get(), &held) == 0 &&
         ::fstatat(fd_.get(), LockFile(stem).c_str(), &named, AT_SYMLINK_NOFOLLOW) == 0 &&
         held.st_ino == named.st_ino;
}

// The lock file goes last: once it has gone, a new owner may be making files.
void RunDir::RemoveFiles(const std::string& stem, bool lock_too) const {
  const std::string prefix = stem + ".";
  const std::string lock = LockFile(stem);
  for (const std::string& file : List()) {
    if (file.starts_with(prefix) && file != lock) ::unlinkat(fd_.get(), file.c_str(), 0);
  }
  if (lock_too) ::unlinkat(fd_.get(), lock.c_str(), 0);
}

RunDir::Lease::Lease(const RunDir& dir, std::string stem, Fd lock)
    : dir_(&dir), stem_(std::move(stem)), lock_(std::move(lock)) {}

RunDir::Lease::~Lease() {
  if (lock_ && !fork_stamp_.inherited() && IsHeld()) dir_->RemoveFiles(stem_, true);
}

bool RunDir::Lease::Renew() {
  if (IsHeld()) return true;
  std::optional<Fd> lock = dir_->Lock(stem_, Duration::zero());
  if (lock) lock_ = std::move(*lock);
  return lock.has_value();
}

}  // namespace tensorferry::io
