// DeviceSegment, on the driver's virtual memory management.

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <map>
#include <utility>

#include "base/text.h"
#include "device/cuda/range_copier.h"
#include "device/device_segment.h"

namespace tensorferry::device {
namespace {

constexpr CUmemAllocationHandleType kByDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

std::atomic<std::uint64_t> last_segment_id{std::uint64_t{1} << 48U};

class CudaSegment final : public DeviceSegment {
 public:
  using DeviceSegment::Share;

  explicit CudaSegment(int reader) : context_(Context::Of(reader)) {}

  ~CudaSegment() override {
    const Context::Scope scope(context_);
    const Driver& driver = context_.driver();
    if (is_mapped_) driver.call_cuMemUnmap(address_, description_.size);
    if (address_ != 0) driver.call_cuMemAddressFree(address_, description_.size);
    if (handle_) driver.call_cuMemRelease(*handle_);
  }

  void Create(std::uint64_t size) {
    ordinal_ = context_.ordinal();
    const Context::Scope scope(context_);
    const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                         .requestedHandleTypes = kByDescriptor,
                                         .location = {CU_MEM_LOCATION_TYPE_DEVICE, ordinal_}};
    std::size_t unit = 0;
    TF_CUDA_CHECK(context_, cuMemGetAllocationGranularity, &unit, &properties,
                  CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    if (size < unit) throw ConfigError("the driver takes no less than " + base::FormatBytes(unit));
    description_ = {++last_segment_id, ListGpus().at(ordinal_).uuid, size / unit * unit};
    CUmemGenericAllocationHandle handle = 0;
    TF_CUDA_CHECK(context_, cuMemCreate, &handle, description_.size, &properties, 0);
    Map(handle, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    int exported = -1;
    TF_CUDA_CHECK(context_, cuMemExportToShareableHandle, &exported, handle, kByDescriptor, 0);
    file_ = io::Fd::Open([&] { return ::fcntl(exported, F_DUPFD_CLOEXEC, 0); });
    ::close(exported);
    if (!file_) throw DeviceError("this process is out of file descriptors (RLIMIT_NOFILE)");
  }

  void Import(const io::Fd& file, Description description, int ordinal) {
    description_ = std::move(description);
    ordinal_ = ordinal;
    const Context::Scope scope(context_);
    CUmemGenericAllocationHandle handle = 0;
    TF_CUDA_CHECK(context_, cuMemImportFromShareableHandle, &handle,
                  std::bit_cast<void*>(std::intptr_t{file.get()}), kByDescriptor);
    Map(handle, CU_MEM_ACCESS_FLAGS_PROT_READ);
  }

  bool AllowReads(int ordinal) override {
    if (ordinal == context_.ordinal()) return true;
    const base::MutexLock lock(mutex_);
    const auto [entry, is_new] = readers_.try_emplace(ordinal);
    const Context::Scope scope(context_);
    if (is_new) entry->second = Allow(ordinal, CU_MEM_ACCESS_FLAGS_PROT_READ) == CUDA_SUCCESS;
    return entry->second;
  }

  void Download(const std::byte* from, std::span<std::byte> to) override {
    const auto completion = std::make_shared<Completion>(nullptr);
    const auto finish = [&] {
      completion->EndPart();
      completion->WaitUntil(base::kNever);
    };
    try {
      const WaitLimit no_limit;
      const Context::Scope scope(context_);
      auto* const idle = static_cast<CUstream>(IdleStream(context_.ordinal()).stream);
      RangeCopier(SideStream::Acquire(context_, idle, nullptr, Direction::kToHost, no_limit),
                  Direction::kToHost, completion, no_limit)
          .Queue(to.data(), reinterpret_cast<CUdeviceptr>(from), to.size());
    } catch (...) {
      finish();
      throw;
    }
    finish();
    completion->RaiseFailure();
  }

 private:
  void Map(CUmemGenericAllocationHandle handle, CUmemAccess_flags access) {
    handle_ = handle;
    TF_CUDA_CHECK(context_, cuMemAddressReserve, &address_, description_.size, 0, 0, 0);
    TF_CUDA_CHECK(context_, cuMemMap, address_, description_.size, 0, handle, 0);
    is_mapped_ = true;
    data_ = std::bit_cast<std::byte*>(address_);
    context_.Check(Allow(context_.ordinal(), access), "cuMemSetAccess");
  }

  CUresult Allow(int ordinal, CUmemAccess_flags access) const {
    const CUmemAccessDesc grant{{CU_MEM_LOCATION_TYPE_DEVICE, ordinal}, access};
    return context_.driver().call_cuMemSetAccess(address_, description_.size, &grant, 1);
  }

  const Context& context_;
  std::optional<CUmemGenericAllocationHandle> handle_;
  CUdeviceptr address_ = 0;
  bool is_mapped_ = false;
  base::Mutex mutex_;
  std::map<int, bool> readers_ TF_GUARDED_BY(mutex_);
};

struct IdleStreams {
  base::Mutex mutex;
  std::map<int, CUstream> by_ordinal TF_GUARDED_BY(mutex);
};

}  // namespace

std::shared_ptr<DeviceSegment> DeviceSegment::Create(int ordinal, std::uint64_t size) {
  auto segment = std::make_unique<CudaSegment>(ordinal);
  segment->Create(size);
  return CudaSegment::Share(std::move(segment));
}

std::shared_ptr<DeviceSegment> DeviceSegment::Import(const io::Fd& file, Description description,
                                                     std::optional<int> reader) {
  const std::vector<Gpu> gpus = ListGpus();
  const auto own = std::ranges::find(gpus, description.uuid, &Gpu::uuid);
  if (own == gpus.end()) throw ConfigError("this process does not see its GPU");
  const auto ordinal = static_cast<int>(own - gpus.begin());
  auto segment = std::make_unique<CudaSegment>(reader.value_or(ordinal));
  segment->Import(file, std::move(description), ordinal);
  return CudaSegment::Share(std::move(segment));
}

Device IdleStream(int ordinal) {
  const Context& context = Context::Of(ordinal);
  auto& streams = base::PerProcess<IdleStreams>();
  const base::MutexLock lock(streams.mutex);
  CUstream& stream = streams.by_ordinal[ordinal];
  const Context::Scope scope(context);
  if (stream == nullptr)
    TF_CUDA_CHECK(context, cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING, 0);
  return {ordinal, stream};
}

}  // namespace tensorferry::device
