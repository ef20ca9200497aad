#pragma once

#include <sys/types.h>

#include <string>

#include "io/fd.h"
#include "io/run_dir.h"

namespace tensorferry::transport {

// A sign that a name is in use which outlasts the deletion of run_dir: a read lock on one byte of
// the directory above it. Any user could make such a lock, so it only ever delays a newcomer.
class NameGuard {
 public:
  // If the name's owner is alive but has lost its lock file, this gives it time to make another.
  NameGuard(const io::RunDir& run_dir, const std::string& name_stem);

  // Call it once the name is ours.
  void Hold() const;

 private:
  bool IsHeldByAnother() const;

  const io::Fd parent_;
  const off_t byte_;
};

}  // namespace tensorferry::transport
