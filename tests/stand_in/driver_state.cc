#include "stand_in/driver_state.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <utility>

namespace stand_in {
namespace {

// Work runs late, so that whoever does not wait for it meets the wrong bytes.
constexpr std::chrono::microseconds kDelay(300);

[[noreturn]] void Serve(CUstream stream) {
  Driver& driver = TheDriver();
  ::pthread_setname_np(::pthread_self(), "stand-in");
  base::MutexLock lock(driver.mutex);
  while (true) {
    stream->given.wait(lock, [&] { return !stream->queue.empty(); });
    const CUstream_st::Work work = std::move(stream->queue.front());
    stream->queue.pop_front();
    CUresult& broken = stream->context->broken;
    driver.state.progressed.wait(lock, [&]() TF_REQUIRES(driver.mutex) {
      if (stream->has_priority && driver.state.held.contains("side streams")) return false;
      if (work.is_kernel && driver.state.held.contains("kernels")) return false;
      return broken != CUDA_SUCCESS || std::ranges::all_of(work.after, Call::Reached);
    });
    if (work.run && broken == CUDA_SUCCESS) {
      lock.unlock();
      std::this_thread::sleep_for(kDelay);
      const CUresult result = work.run();
      lock.lock();
      if (result != CUDA_SUCCESS) broken = result;
    }
    if (work.end) work.end();
    ++stream->ended;
    driver.state.progressed.notify_all();
  }
}

}  // namespace

Driver& TheDriver() {
  static Driver* const driver = [] {
    // The analysis cannot follow a lock that one handler takes and another releases.
    const auto unlock = []() TF_NO_THREAD_SAFETY_ANALYSIS { TheDriver().mutex.unlock(); };
    ::pthread_atfork([]() TF_NO_THREAD_SAFETY_ANALYSIS { TheDriver().mutex.lock(); }, unlock,
                     unlock);
    return new Driver;
  }();
  return *driver;
}

std::map<std::string, Entry>& Entries() {
  static auto* const entries = new std::map<std::string, Entry>;
  return *entries;
}

// NOLINTBEGIN(concurrency-mt-unsafe): tests set these before they start threads.
const std::vector<int>& VisibleDevices() {
  static const auto* const visible = [] {
    const char* const setting = std::getenv("CUDA_VISIBLE_DEVICES");
    auto* const numbers = new std::vector<int>;
    for (const char digit : std::string(setting != nullptr ? setting : "0,1")) {
      if (digit >= '0' && digit < '0' + kDevices) numbers->push_back(digit - '0');
    }
    return numbers;
  }();
  return *visible;
}

bool Reaches(int ordinal, int other) {
  return ordinal == other || std::getenv("STAND_IN_NO_PEERS") == nullptr;
}
// NOLINTEND(concurrency-mt-unsafe)

std::byte* Access(Call& call, CUstream stream, CUdeviceptr address, std::size_t size, bool writes,
                  CUstream_st::Work& work) {
  std::byte* const bytes = Resolve(call.state.allocations, address, size);
  Require(bytes != nullptr);
  Allocation& allocation = std::prev(call.state.allocations.upper_bound(address))->second;
  if (!allocation.access) return bytes;
  const CUmemAccess_flags granted = allocation.access->at(stream->context->ordinal);
  Require(granted == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ||
          (granted == CU_MEM_ACCESS_FLAGS_PROT_READ && !writes));
  ++allocation.copies;
  work.end = [&allocation, earlier = std::move(work.end)] {
    --allocation.copies;
    if (earlier) earlier();
  };
  return bytes;
}

std::vector<CUcontext>& ContextStack() {
  thread_local std::vector<CUcontext> stack;
  return stack;
}

CUstreamCaptureMode& CaptureMode() {
  thread_local CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  return mode;
}

void Abort(const std::string& why) {
  std::fprintf(stderr, "CUDA stand-in: %s\n", why.c_str());
  std::abort();
}

Call::Call(const char* entry, bool needs_init)
    : state(TheDriver().state), lock_(TheDriver().mutex) {
  ++state.counts[entry];
  Require(state.owner == ::getpid() || (!needs_init && state.owner == 0),
          CUDA_ERROR_NOT_INITIALIZED);
  ++state.counts["held"];
  state.progressed.wait(lock_, [&] { return !state.held.contains(entry); });
  --state.counts["held"];
  Failure& failure = state.failures[entry];
  if (failure.times == 0 || failure.skip-- > 0) return;
  --failure.times;
  Require(false, failure.result);
}

CUcontext Call::Context() {
  Require(!ContextStack().empty(), CUDA_ERROR_INVALID_CONTEXT);
  CUcontext context = ContextStack().back();
  Require(context->broken == CUDA_SUCCESS, context->broken);
  return context;
}

CUstream Call::Stream(CUstream handle) {
  CUcontext context = Context();
  if (handle == CU_STREAM_PER_THREAD) {
    thread_local std::array<CUstream, kDevices> own{};
    CUstream& stream = own.at(context->ordinal);
    return stream != nullptr ? stream : stream = NewStream(context, true);
  }
  if (handle == nullptr || handle == CU_STREAM_LEGACY) {
    if (context->legacy == nullptr) context->legacy = NewStream(context, true);
    return context->legacy;
  }
  if (std::ranges::none_of(state.streams, [&](const auto& one) { return &one == handle; })) {
    Abort("a stream was used that does not exist");
  }
  Require(handle->context == context, CUDA_ERROR_INVALID_HANDLE);
  return handle;
}

CUstream Call::NewStream(CUcontext context, bool blocking) {
  CUstream stream = &state.streams.emplace_back();
  stream->context = context;
  stream->blocking = blocking;
  std::thread(Serve, stream).detach();
  return stream;
}

Mark Call::Queue(CUstream stream, CUstream_st::Work work) {
  CUstream legacy = stream->context->legacy;
  if (stream->capture != CU_STREAM_CAPTURE_STATUS_NONE) Abort("work went into a graph capture");
  for (CUstream_st& other : state.streams) {
    if (other.context != stream->context || !other.blocking || !stream->blocking) continue;
    if (stream == legacy || &other == legacy) work.after.push_back({&other, other.queued});
  }
  stream->queue.push_back(std::move(work));
  stream->given.notify_one();
  return {stream, ++stream->queued};
}

bool Call::Reached(Mark mark) { return mark.stream == nullptr || mark.stream->ended >= mark.count; }

void Call::Await(Mark mark) {
  state.progressed.wait(lock_, [&] { return Reached(mark); });
  if (mark.stream == nullptr) return;
  Require(mark.stream->context->broken == CUDA_SUCCESS, mark.stream->context->broken);
}

void Call::Unsafe() {
  if (CaptureMode() != CU_STREAM_CAPTURE_MODE_GLOBAL) return;
  for (CUstream_st& stream : state.streams) {
    if (stream.capture == CU_STREAM_CAPTURE_STATUS_NONE) continue;
    stream.capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    Require(false, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  }
}

std::byte* Resolve(const std::map<std::uintptr_t, Allocation>& allocations, std::uintptr_t address,
                   std::size_t size) {
  const auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  const auto& [begin, allocation] = *std::prev(after);
  return address - begin + size <= allocation.size ? allocation.bytes + (address - begin) : nullptr;
}

}  // namespace stand_in
