#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "base/clock.h"
#include "cli/system.h"
#include "diagnostics/common/scratch_dir.h"
#include "diagnostics/common/subprocess.h"
#include "diagnostics/soak/shared_state.h"

namespace tensorferry::diagnostics::soak {

// Starts the soak's processes, injects faults into them and watches them. It throws Violation when
// it finds a guarantee broken.
class Controller {
 public:
  struct Footprint {
    std::uint64_t resident_bytes = 0;
    std::uint64_t descriptors = 0;
  };

  // The last process stands for another node. It enters `remote_netns`, unless that is empty.
  Controller(Config config, std::size_t process_count, std::uint64_t max_bytes,
             std::string remote_netns);
  ~Controller();

  const SharedState& shared() const { return shared_; }
  std::uint64_t kills() const { return kills_; }
  std::uint64_t stops() const { return stops_; }
  std::uint64_t cuts() const { return cuts_; }

  // Kills and restarts a process, or stops one for a while. The first is never killed, so that
  // what it leaks adds up. It also has Watch cut the next TCP connection that it finds busy.
  void InjectFault();
  // Stops the first process for twice peer_timeout.
  void StopFirstProcess();
  bool IsFirstProcessStopped() const { return processes_[0].resume_at != base::kNever; }
  // Resumes stopped processes that are due, and looks for crashes and hangs. Call it often.
  void Watch();

  // A pause stops the traffic. IsQuiescent is true once every send is accounted for and every slot
  // and table entry has gone. It throws if that takes too long.
  void BeginPause();
  bool IsQuiescent() const;
  void EndPause() { shared_.pause = 0; }
  Footprint FirstProcessFootprint() const;

  // Lets the processes close.
  void Finish();

 private:
  struct Progress {
    std::uint64_t steps = 0;
    base::Time seen;
  };
  struct Process {
    std::unique_ptr<Subprocess> child;
    base::Time resume_at = base::kNever;
    Progress sender;
    Progress receiver;
  };

  void Start(std::size_t rank);
  std::string MissingAt(std::size_t rank) const;

  const Config config_;
  const std::string remote_netns_;
  const ScratchDir remote_run_dir_;
  const io::Fd shared_file_;
  const cli::Mapping mapping_;
  SharedState& shared_;
  std::vector<Process> processes_;
  std::mt19937_64 random_;
  std::uint64_t kills_ = 0;
  std::uint64_t stops_ = 0;
  std::uint64_t cuts_ = 0;
  bool owes_cut_ = false;
  std::uint64_t starts_ = 0;
  std::uint64_t pauses_ = 0;
  base::Time pause_began_;
};

}  // namespace tensorferry::diagnostics::soak
