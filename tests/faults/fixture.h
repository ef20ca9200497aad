#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "faults/isolation.h"
#include "faults/worker.h"
#include "support/errors.h"
#include "support/pattern.h"
#include "support/sandbox.h"

// Runs the TEST_Ps of `suite`, an alias of OnEveryPath, on each path.
#define ON_EVERY_PATH(suite)                                                                   \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::Values(Path::kShm, Path::kFile, Path::kInline), \
                           PathName)

namespace tensorferry::testing {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

// For a test that waits for peer_timeout to pass. A live peer on a loaded machine still meets it.
inline constexpr Duration kShortPeerTimeout = 1500ms;

// For a test in which it must not pass.
inline constexpr Duration kLongPeerTimeout = 10min;

inline constexpr const char* kAnyPort = "tcp://127.0.0.1:0";

// Two nodes, and the settings of a sender and a receiver. Both are on the first node until a test
// says otherwise.
class Faults : public ::testing::Test {
 protected:
  explicit Faults(bool has_own_network = true);

  // Has messages take `path`. For kInline, the receiver moves to the other node and listens.
  void Use(Path path);
  // Gives the first node a shm_dir and a spill_dir of this size each. Needs CanMount.
  void Shrink(std::uint64_t bytes);
  void SetPeerTimeout(Duration timeout);
  // Has the receiver's successors listen where it does, if it does.
  void KeepThePort(const Worker& receiver);
  // What lies in the first node's run_dir, sorted.
  std::vector<std::string> RunDirFiles() const;

  Sandbox node;
  Sandbox other_node;
  Config sending = node.config();
  Config receiving = node.config();
};

class OnEveryPath : public Faults, public ::testing::WithParamInterface<Path> {
 protected:
  OnEveryPath() { Use(path()); }

  static Path path() { return GetParam(); }
};

inline std::string PathName(const ::testing::TestParamInfo<Path>& run) {
  return std::string(ToString(run.param));
}

// Whether the worker comes to have no slot, whether for its own messages or for pulled ones.
::testing::AssertionResult Drains(Worker& worker);

// Sends two messages and expects them, and nothing else, to arrive.
void ExpectToWork(Worker& sender, Worker& receiver);

// What /proc shows of a worker. `field` is a size in its status file, such as "VmRSS:".
std::uint64_t StatusBytes(const Worker& worker, const char* field);
std::size_t OpenDescriptors(const Worker& worker);
std::size_t MappedSegments(const Worker& worker);

}  // namespace tensorferry::testing
