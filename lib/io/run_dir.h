#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/mutex.h"
#include "io/fd.h"
#include "tensorferry/config.h"

namespace tensorferry::io {

// The directory where a node's endpoints meet. It holds only sockets and empty files, which can be
// made even when the tmpfs is full.
//
// A file is named `<stem>.<anything>` and belongs to whoever holds the kernel's lock on
// `<stem>.lock`. That lock is seen across PID namespaces and ends with its process, however it
// dies.
class RunDir {
 public:
  // Every stem starts with this.
  static constexpr std::string_view kStemPrefix = "tf-";

  // Ownership of a stem. Destroying it removes the stem's files. The RunDir must outlive it.
  class Lease {
   public:
    Lease(Lease&&) noexcept = default;
    Lease& operator=(Lease&&) = delete;
    ~Lease();

    const std::string& stem() const { return stem_; }
    // False once its lock file has been deleted.
    bool IsHeld() const { return dir_->IsCurrent(stem_, lock_); }
    // Takes the stem again if it is no longer held, without waiting. False if it has a new owner.
    // Throws ConfigError.
    bool Renew();

   private:
    friend class RunDir;
    Lease(const RunDir& dir, std::string stem, Fd lock);

    const RunDir* dir_;
    std::string stem_;
    Fd lock_;
    base::ForkStamp fork_stamp_;
  };

  // Opens `run_dir`, making it if needed. Throws ConfigError unless it is this user's alone.
  explicit RunDir(const Config& config);

  int fd() const { return fd_.get(); }
  const std::string& path() const { return path_; }

  // A path to `file` that fits a Unix socket address.
  std::string SocketPath(const std::string& file) const;

  // Takes a stem, clearing what a dead owner left. std::nullopt if its owner is alive.
  std::optional<Lease> Acquire(const std::string& stem) const;

  // Whether a live process, this one included, owns `stem`.
  bool IsLive(const std::string& stem) const;

  // Removes the files of every owner that has died.
  void Sweep() const;

  std::vector<std::string> List() const;
  // Whether `file` is known not to be there.
  bool Lacks(const std::string& file) const;

  // Makes a marker: an empty file whose name is its data. Unless `old` is empty, the new marker
  // replaces it atomically. On failure it returns false, and errno says why.
  bool PutMarker(const std::string& file, const std::string& old) const;
  void RemoveMarker(const std::string& file) const;
  // Recreates any of this object's markers that have been deleted.
  void RestoreMarkers() const;

  // Whether the directory has been deleted, so that path() leads to nothing or to another one.
  bool IsDeleted() const;
  // Moves to the directory at path(), making it if needed. fd() keeps its number, so other threads
  // may go on using this object. Throws as the constructor does.
  void Reopen();

 private:
  Fd Open() const;
  std::optional<Fd> Lock(const std::string& stem, Duration timeout) const;
  Fd OpenLock(const std::string& stem, int flags) const;
  bool IsCurrent(const std::string& stem, const Fd& lock) const;
  void RemoveFiles(const std::string& stem, bool lock_too) const;

  const bool is_default_;
  std::string path_;
  Fd fd_;
  mutable base::Mutex markers_mutex_;
  mutable std::set<std::string> markers_ TF_GUARDED_BY(markers_mutex_);
};

}  // namespace tensorferry::io
