#pragma once

#include <cuda.h>
#include <sys/types.h>

#include <array>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/mutex.h"

namespace stand_in {

// A position in a stream: the number of operations queued on it up to some moment.
struct Mark {
  CUstream stream = nullptr;
  std::uint64_t count = 0;
};

}  // namespace stand_in

// NOLINTBEGIN(readability-identifier-naming): cuda.h declares these.
struct CUctx_st {
  int ordinal = 0;
  bool retained = false;
  CUresult broken = CUDA_SUCCESS;
  CUstream legacy = nullptr;
};

struct CUstream_st {
  struct Work {
    std::vector<stand_in::Mark> after;
    std::function<CUresult()> run;  // Without the lock. It may be empty.
    std::function<void()> end;      // With the lock, even if it never ran. It may be empty.
    bool is_kernel = false;
  };

  CUcontext context = nullptr;
  bool blocking = false;  // Whether its work is ordered with that of the legacy stream.
  bool has_priority = false;
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  std::deque<Work> queue;
  std::uint64_t queued = 0;
  std::uint64_t ended = 0;
  std::condition_variable given;
};

struct CUevent_st {
  CUcontext context = nullptr;
  unsigned flags = 0;
  stand_in::Mark mark;
};
// NOLINTEND(readability-identifier-naming)

namespace stand_in {

namespace base = tensorferry::base;

inline constexpr int kDevices = 2;

// Its address is reserved and cannot be read. The bytes are elsewhere.
struct Allocation {
  std::size_t size = 0;
  int ordinal = 0;
  std::byte* bytes = nullptr;
  bool managed = false;
  // For memory from cuMemMap: what each device may do there, and the copies that have not ended.
  std::optional<std::array<CUmemAccess_flags, kDevices>> access;
  int copies = 0;
};

struct Registration {
  std::size_t size = 0;
  CUcontext only_for = nullptr;  // Null if it is portable.
  bool read_only = false;
  bool allocated = false;  // By cuMemHostAlloc.
  std::string file;        // What was mapped there.
  int copies = 0;          // Queued or running.
};

struct Failure {
  CUresult result = CUDA_SUCCESS;
  int skip = 0;
  int times = 0;
};

struct DriverState {
  std::condition_variable progressed;
  pid_t owner = 0;  // The process that called cuInit.
  std::array<CUctx_st, kDevices> contexts{{{0}, {1}}};
  std::list<CUstream_st> streams;
  std::set<CUevent> events;
  std::map<std::uintptr_t, Allocation> allocations;
  std::map<std::uintptr_t, Registration> registrations;
  std::map<std::string, Failure> failures;
  std::set<std::string> held;
  std::map<std::string, std::int64_t> counts;
};

// All the driver's state is under one lock.
struct Driver {
  base::Mutex mutex;
  DriverState state TF_GUARDED_BY(mutex);
};
Driver& TheDriver();

// Thrown inside an entry, which then returns it.
struct Refusal {
  CUresult result;
};

inline void Require(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw Refusal{otherwise};  // NOLINT(bugprone-std-exception-baseclass)
}

// Ends the process on misuse that a real driver would accept, and that would corrupt memory later.
[[noreturn]] void Abort(const std::string& why);

// Holds the lock for one call of an entry, and refuses it if it must fail.
class Call {
 public:
  explicit Call(const char* entry, bool needs_init = true);

  // The thread's context. Refuses if it has none, or if that is broken.
  static CUcontext Context();
  // Resolves the default stream's handles.
  CUstream Stream(CUstream handle);
  CUstream NewStream(CUcontext context, bool blocking);
  Mark Queue(CUstream stream, CUstream_st::Work work);
  void Await(Mark mark);
  static bool Reached(Mark mark);
  // Marks a call that is forbidden during another's graph capture, unless the thread is relaxed.
  void Unsafe();

  DriverState& state;

 private:
  base::MutexLock lock_;
};

// The machine's number for each ordinal, as CUDA_VISIBLE_DEVICES has it.
const std::vector<int>& VisibleDevices();
// Two GPUs reach each other unless STAND_IN_NO_PEERS is set.
bool Reaches(int ordinal, int other);
// The bytes that a copy on `stream` reaches at `address`. It keeps them mapped until `work` ends.
std::byte* Access(Call& call, CUstream stream, CUdeviceptr address, std::size_t size, bool writes,
                  CUstream_st::Work& work);

std::vector<CUcontext>& ContextStack();
CUstreamCaptureMode& CaptureMode();

// The bytes behind [address, address + size), or null if they are not in one allocation.
std::byte* Resolve(const std::map<std::uintptr_t, Allocation>& allocations, std::uintptr_t address,
                   std::size_t size);

// The entries, by name.
struct Entry {
  int version = 0;
  void* address = nullptr;
};
std::map<std::string, Entry>& Entries();

template <auto kBody>
struct Guarded;

template <typename... Args, void (*kBody)(Args...)>
struct Guarded<kBody> {
  static CUresult Run(Args... args) {
    try {
      kBody(args...);
      return CUDA_SUCCESS;
    } catch (const Refusal& refusal) {
      return refusal.result;
    }
  }
};

template <typename Signature>
bool Offer(const char* name, int version, Signature entry) noexcept {
  return Entries().emplace(name, Entry{version, reinterpret_cast<void*>(entry)}).second;
}

}  // namespace stand_in

// Offers `body` as an entry. It compiles only with the Toolkit's signature for that version.
#define STAND_IN_ENTRY(name, version, body) \
  const bool kOffers_##name =               \
      ::stand_in::Offer<PFN_##name##_v##version>(#name, version, ::stand_in::Guarded<body>::Run)
