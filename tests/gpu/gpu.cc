#include "gpu/gpu.h"

#include <dlfcn.h>

#include <bit>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <utility>

#include "base/mutex.h"
#include "stand_in/control.h"

namespace tensorferry::testing {
namespace {

using device::Context;

#define CALL(context, name, version, ...) \
  (context).Check(TF_CUDA_ENTRY((context).driver(), name, version)(__VA_ARGS__), #name)

template <typename Function>
Function* Control(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(::dlopen("libcuda.so.1", RTLD_NOW), name));
}

bool HasRealGpu() {
  void* const library = ::dlopen("libcuda.so.1", RTLD_NOW);
  return library != nullptr && ::dlsym(library, "StandInCount") == nullptr;
}

const Context& LoadedContext(int ordinal) {
  LoadDriver();
  return Context::Of(ordinal);
}

// Freeing device memory waits for every stream, so blocks are kept for reuse.
class Blocks {
 public:
  static Blocks& Of(int ordinal) {
    static auto* const all = new std::array<Blocks, 2>;
    return all->at(ordinal);
  }

  CUdeviceptr Take(const Context& context, std::uint64_t size) {
    const base::MutexLock lock(mutex_);
    if (wiper_ == nullptr) {
      TF_CUDA_CHECK(context, cuStreamCreateWithPriority, &wiper_, CU_STREAM_NON_BLOCKING, 0);
    }
    if (const auto found = free_.find(size); found != free_.end()) {
      return free_.extract(found).mapped();
    }
    CUdeviceptr block = 0;
    TF_CUDA_CHECK(context, cuMemAlloc, &block, size);
    return block;
  }

  // It fails in a broken context, where nothing is read any more.
  void Return(const Context& context, CUdeviceptr block, std::uint64_t size) {
    const Context::Scope scope(context);
    TF_CUDA_ENTRY(context.driver(), cuMemsetD8Async, 3020)(block, 0xee, size, wiper_);
    context.driver().call_cuStreamSynchronize(wiper_);
    const base::MutexLock lock(mutex_);
    free_.emplace(size, block);
  }

 private:
  base::Mutex mutex_;
  CUstream wiper_ = nullptr;  // Set once, by the first Take, before any block can be returned.
  std::multimap<std::uint64_t, CUdeviceptr> free_ TF_GUARDED_BY(mutex_);
};

CUdeviceptr OnDevice(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

std::uint64_t SizeOf(const TensorRef& tensor) { return ByteSize(tensor.dtype, tensor.shape); }

}  // namespace

bool LoadDriver() {
  static const bool kIsStandIn = [] {
    const char* const setting = std::getenv("GPU_DRIVER");  // NOLINT(concurrency-mt-unsafe)
    const std::string wanted = setting != nullptr ? setting : "";
    if (wanted != "stand-in" && HasRealGpu()) return false;
    if (wanted == "real") throw ConfigError("GPU_DRIVER=real, and there is no CUDA driver");
    const auto path = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() /
                      "stand-in/libcuda.so.1";
    if (::dlopen(path.c_str(), RTLD_NOW) == nullptr)
      throw ConfigError("cannot load " + path.string());
    return true;
  }();
  return kIsStandIn;
}

void FailCalls(const char* entry, CUresult result, int skip, int times) {
  Control<decltype(StandInFail)>("StandInFail")(entry, result, skip, times);
}

void HoldDriver(const char* what, bool held) {
  Control<decltype(StandInHold)>("StandInHold")(what, held);
}

void BreakContext(int ordinal) { Control<decltype(StandInBreak)>("StandInBreak")(ordinal); }

std::int64_t DriverCount(const char* what) {
  return Control<decltype(StandInCount)>("StandInCount")(what);
}

Stream::Stream(int ordinal) : context_(LoadedContext(ordinal)) {
  const Context::Scope scope(context_);
  TF_CUDA_CHECK(context_, cuStreamCreateWithPriority, &stream_, CU_STREAM_NON_BLOCKING, 0);
}

std::shared_ptr<std::byte> Stream::Allocate(std::uint64_t size) const {
  const Context::Scope scope(context_);
  size = std::bit_ceil(size);
  const CUdeviceptr block = Blocks::Of(context_.ordinal()).Take(context_, size);
  return {std::bit_cast<std::byte*>(block), [&context = context_, block, size](std::byte*) {
            Blocks::Of(context.ordinal()).Return(context, block, size);
          }};
}

void Stream::Upload(std::span<const std::byte> bytes, const void* to) const {
  const Context::Scope scope(context_);
  TF_CUDA_CHECK(context_, cuMemcpyHtoDAsync, OnDevice(to), bytes.data(), bytes.size(), stream_);
  Synchronize();
}

void Stream::Download(const void* from, std::span<std::byte> bytes) const {
  const Context::Scope scope(context_);
  TF_CUDA_CHECK(context_, cuMemcpyDtoHAsync, bytes.data(), OnDevice(from), bytes.size(), stream_);
  Synchronize();
}

void Stream::Fill(const TensorRef& tensor, unsigned char value) const {
  const Context::Scope scope(context_);
  CALL(context_, cuMemsetD8Async, 3020, OnDevice(tensor.data), value, SizeOf(tensor), stream_);
}

void Stream::Synchronize() const {
  const Context::Scope scope(context_);
  TF_CUDA_CHECK(context_, cuStreamSynchronize, stream_);
}

TensorRef Stream::Put(TensorRef view, std::span<const std::byte> storage) const {
  const std::shared_ptr<std::byte> copy = Allocate(storage.size());
  if (!storage.empty()) Upload(storage, copy.get());
  view.data = copy.get() + (static_cast<const std::byte*>(view.data) - storage.data());
  view.owner = copy;
  view.device = device();
  return view;
}

TensorRef Stream::Pattern(std::uint64_t size, std::uint64_t seed, std::string name) const {
  const TensorRef pattern = PatternTensor(size, seed, std::move(name));
  return Put(pattern, {static_cast<const std::byte*>(pattern.data), size});
}

std::vector<std::byte> Stream::Bytes(const TensorRef& tensor) const {
  std::vector<std::byte> bytes(SizeOf(tensor));
  Download(tensor.data, bytes);
  return bytes;
}

::testing::AssertionResult Stream::Holds(const TensorRef& tensor, std::uint64_t seed) const {
  return HasPattern(Bytes(tensor), SizeOf(tensor), seed);
}

Gate::Gate(const Stream& stream) {
  const Context::Scope scope(stream.context_);
  const CUhostFn wait = [](void* opened) {
    std::unique_ptr<std::future<void>>(static_cast<std::future<void>*>(opened))->wait();
  };
  CALL(stream.context_, cuLaunchHostFunc, 10000, stream.stream_, wait,
       new std::future<void>(opener_.get_future()));
}

TensorOut OutOf(const TensorRef& tensor) {
  return {tensor.name,    const_cast<void*>(tensor.data),
          tensor.dtype,   tensor.shape,
          tensor.strides, tensor.owner,
          tensor.device,  tensor.pages};
}

void GpuTest::TearDown() {
  if (LoadDriver()) Control<decltype(StandInStopFailing)>("StandInStopFailing")();
}

void GpuTest::WarmUp(Endpoint& sender, Endpoint& receiver) const {
  const TensorRef tensor = stream.Pattern(kMiB, 0);
  sender.Send(receiver.address(), {tensor});
  receiver.Recv({.timeout = kPatient})["x"].CopyTo(OutOf(tensor)).Wait(kPatient);
  ASSERT_TRUE(Eventually([&] { return sender.stats().at("arena_live_slots") == 0; }));
}

}  // namespace tensorferry::testing
