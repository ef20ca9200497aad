#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "diagnostics/bench/workload.h"
#include "diagnostics/common/subprocess.h"

namespace tensorferry::diagnostics::bench {

// One of the two processes.
struct Side {
  bool leads;  // The one that sends first, and keeps the times.
  const ControlSocket& other;
  const Config& config;
  std::string
      scratch;  // A directory that the two share: in `shm_dir`, or at the cap in `spill_dir`.
};

// A way to move tensors. Both processes make one for each workload, at the same step. Only Send and
// Receive are timed.
class Contender {
 public:
  virtual ~Contender() = default;

  // Why it cannot run this workload here, or nothing. Only the leader is asked.
  virtual std::string SkipReason() const { return {}; }

  // Returns a time if the sample ends then, rather than at the receipt.
  virtual std::optional<base::Time> Send(const Payload& payload) = 0;
  virtual void Receive() = 0;

  // What Receive got, which is held until Release.
  virtual std::vector<formats::Bytes> Received() const = 0;
  // The path that it took, where there is a choice.
  virtual std::string_view ReceivedPath() const { return {}; }
  virtual void Release() {}

  // After the last Send of a batch, for a contender whose messages move only while it is called.
  virtual void Push() {}
  // Waits for the other process's Release to take effect.
  virtual void AwaitRelease() {}
};

// Memory of this size that both processes map.
io::Fd ShareMemory(const Side& side, std::uint64_t bytes);

std::unique_ptr<Contender> MakeTensorferry(const Side& side, const Workload& workload);
std::unique_ptr<Contender> MakeSleepingRing(const Side& side, const Workload& workload);
std::unique_ptr<Contender> MakeSpinningRing(const Side& side, const Workload& workload);
std::unique_ptr<Contender> MakeFutex(const Side& side, const Workload& workload);
std::unique_ptr<Contender> MakeSocket(const Side& side, const Workload& workload);
std::unique_ptr<Contender> MakeMemcpy(const Side& side, const Workload& workload);
std::unique_ptr<Contender> MakeFiles(const Side& side, const Workload& workload);
std::unique_ptr<Contender> MakeZeromq(const Side& side, const Workload& workload);

struct ContenderFactory {
  std::string_view name;
  std::unique_ptr<Contender> (*make)(const Side&, const Workload&);
};

// The first is the baseline of the ratios.
std::vector<ContenderFactory> ContendersFor(Pattern pattern);

// A contender that only some builds have adds itself here, before main.
std::vector<std::pair<Pattern, ContenderFactory>>& OptionalContenders();

// How long a contender waits for the other process, which may have died.
inline constexpr std::chrono::milliseconds kWaitTimeout{30'000};

}  // namespace tensorferry::diagnostics::bench
