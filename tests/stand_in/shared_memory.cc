// Virtual memory management: device memory that other processes can map. A memfd stands for it, and
// so it lives while any process has a handle, a descriptor or a mapping.

#include <cudaTypedefs.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <filesystem>
#include <span>

#include "stand_in/driver_state.h"

namespace stand_in {
namespace {

constexpr std::size_t kGranularity = 2U << 20U;
constexpr std::string_view kMemfdName = "stand-in-gpu-";
constexpr CUmemAllocationHandleType kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

struct Physical {
  int fd = -1;
  int ordinal = 0;
  std::size_t size = 0;
  bool exportable = false;
};

Physical& PhysicalOf(CUmemGenericAllocationHandle handle) {
  return *std::bit_cast<Physical*>(handle);
}

void RequireDevice(CUmemLocation location) {
  Require(location.type == CU_MEM_LOCATION_TYPE_DEVICE);
  Require(location.id >= 0 && location.id < std::ssize(VisibleDevices()),
          CUDA_ERROR_INVALID_DEVICE);
}

Allocation& MappedAt(Call& call, CUdeviceptr address, std::size_t size) {
  const auto found = call.state.allocations.find(address);
  Require(found != call.state.allocations.end() && found->second.access &&
          found->second.size == size);
  return found->second;
}

void Granularity(std::size_t* granularity, const CUmemAllocationProp* properties,
                 CUmemAllocationGranularity_flags) {
  const Call call("cuMemGetAllocationGranularity");
  RequireDevice(properties->location);
  *granularity = kGranularity;
}

void Create(CUmemGenericAllocationHandle* handle, std::size_t size,
            const CUmemAllocationProp* properties, unsigned long long flags) {
  const Call call("cuMemCreate");
  RequireDevice(properties->location);
  Require(flags == 0 && size > 0 && size % kGranularity == 0 &&
          properties->type == CU_MEM_ALLOCATION_TYPE_PINNED);
  const int ordinal = properties->location.id;
  const std::string name = std::string(kMemfdName) + std::to_string(VisibleDevices()[ordinal]);
  const int fd = ::memfd_create(name.c_str(), MFD_CLOEXEC);
  Require(fd >= 0 && ::ftruncate(fd, static_cast<off_t>(size)) == 0, CUDA_ERROR_OUT_OF_MEMORY);
  *handle = std::bit_cast<CUmemGenericAllocationHandle>(
      new Physical{fd, ordinal, size, properties->requestedHandleTypes == kDescriptor});
}

void Release(CUmemGenericAllocationHandle handle) {
  const Call call("cuMemRelease");
  ::close(PhysicalOf(handle).fd);
  delete &PhysicalOf(handle);
}

void Export(void* shareable, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
            unsigned long long flags) {
  const Call call("cuMemExportToShareableHandle");
  Require(flags == 0 && type == kDescriptor && PhysicalOf(handle).exportable);
  *static_cast<int*>(shareable) = ::dup(PhysicalOf(handle).fd);
}

void Import(CUmemGenericAllocationHandle* handle, void* shareable, CUmemAllocationHandleType type) {
  const Call call("cuMemImportFromShareableHandle");
  const auto fd = static_cast<int>(std::bit_cast<std::intptr_t>(shareable));
  std::error_code ignored;
  const std::string name =
      std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), ignored);
  const std::size_t at = name.find(kMemfdName);
  struct stat info {};
  Require(type == kDescriptor && at != std::string::npos && ::fstat(fd, &info) == 0);
  const auto device = std::ranges::find(VisibleDevices(), name[at + kMemfdName.size()] - '0');
  Require(device != VisibleDevices().end(), CUDA_ERROR_INVALID_DEVICE);
  *handle = std::bit_cast<CUmemGenericAllocationHandle>(new Physical{
      ::fcntl(fd, F_DUPFD_CLOEXEC, 0), static_cast<int>(device - VisibleDevices().begin()),
      static_cast<std::size_t>(info.st_size)});
}

void ReserveAddresses(CUdeviceptr* address, std::size_t size, std::size_t, CUdeviceptr,
                      unsigned long long flags) {
  const Call call("cuMemAddressReserve");
  Require(flags == 0 && size > 0 && size % kGranularity == 0);
  void* const reserved = ::mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Require(reserved != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  *address = std::bit_cast<CUdeviceptr>(reserved);
}

void FreeAddresses(CUdeviceptr address, std::size_t size) {
  const Call call("cuMemAddressFree");
  Require(!call.state.allocations.contains(address));
  ::munmap(std::bit_cast<void*>(address), size);
}

// No device may touch it until cuMemSetAccess.
void Map(CUdeviceptr address, std::size_t size, std::size_t offset,
         CUmemGenericAllocationHandle handle, unsigned long long flags) {
  const Call call("cuMemMap");
  const Physical& physical = PhysicalOf(handle);
  Require(flags == 0 && offset == 0 && size == physical.size &&
          !call.state.allocations.contains(address));
  void* const bytes = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, physical.fd, 0);
  Require(bytes != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  call.state.allocations[address] = {size, physical.ordinal, static_cast<std::byte*>(bytes)};
  call.state.allocations[address].access.emplace().fill(CU_MEM_ACCESS_FLAGS_PROT_NONE);
  call.state.counts["shared bytes"] += static_cast<std::int64_t>(size);
}

void Unmap(CUdeviceptr address, std::size_t size) {
  Call call("cuMemUnmap");
  const Allocation& allocation = MappedAt(call, address, size);
  if (allocation.copies > 0) Abort("device memory was unmapped under a copy");
  ::munmap(allocation.bytes, size);
  call.state.allocations.erase(address);
  call.state.counts["shared bytes"] -= static_cast<std::int64_t>(size);
}

void SetAccess(CUdeviceptr address, std::size_t size, const CUmemAccessDesc* grants,
               std::size_t count) {
  Call call("cuMemSetAccess");
  Allocation& allocation = MappedAt(call, address, size);
  for (const CUmemAccessDesc& grant : std::span(grants, count)) {
    RequireDevice(grant.location);
    Require(Reaches(grant.location.id, allocation.ordinal), CUDA_ERROR_INVALID_DEVICE);
    allocation.access.value().at(grant.location.id) = grant.flags;
  }
}

STAND_IN_ENTRY(cuMemGetAllocationGranularity, 10020, Granularity);
STAND_IN_ENTRY(cuMemCreate, 10020, Create);
STAND_IN_ENTRY(cuMemRelease, 10020, Release);
STAND_IN_ENTRY(cuMemExportToShareableHandle, 10020, Export);
STAND_IN_ENTRY(cuMemImportFromShareableHandle, 10020, Import);
STAND_IN_ENTRY(cuMemAddressReserve, 10020, ReserveAddresses);
STAND_IN_ENTRY(cuMemAddressFree, 10020, FreeAddresses);
STAND_IN_ENTRY(cuMemMap, 10020, Map);
STAND_IN_ENTRY(cuMemUnmap, 10020, Unmap);
STAND_IN_ENTRY(cuMemSetAccess, 10020, SetAccess);

}  // namespace
}  // namespace stand_in
