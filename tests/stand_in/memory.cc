// Device memory, registrations and copies.

#include <cudaTypedefs.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <memory>
#include <sstream>

#include "stand_in/driver_state.h"

namespace stand_in {
namespace {

constexpr int kGarbage = 0xd7;
constexpr std::size_t kLargestRegistration = std::size_t{2} << 30U;

std::uintptr_t AddressOf(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

void* MapFresh(std::size_t size, int protection) {
  void* pages = ::mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Require(pages != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  if (protection != PROT_NONE) std::memset(pages, kGarbage, size);
  return pages;
}

struct Mapped {
  bool readable = false;
  bool writable = true;
  bool writes_to_disk = false;
  std::string file;  // The device and inode at its start.
};

bool IsOnDisk(const std::string& path) {
  struct statfs system {};
  return ::statfs(path.substr(0, path.rfind('/') + 1).c_str(), &system) == 0 &&
         system.f_type != TMPFS_MAGIC && !path.starts_with("/memfd:") &&
         !path.starts_with("/dev/zero");
}

Mapped Inspect(std::uintptr_t at, std::size_t size) {
  const std::uintptr_t end = at + size;
  Mapped mapped;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; at < end && std::getline(maps, line);) {
    std::istringstream fields(line);
    std::uintptr_t first = 0;
    std::uintptr_t last = 0;
    char dash = 0;
    fields >> std::hex >> first >> dash >> last;
    if (last <= at) continue;
    std::string rights;
    std::string offset;
    std::string device;
    std::string inode;
    std::string path;
    fields >> rights >> offset >> device >> inode >> path;
    if (first > at || rights[0] != 'r') break;
    if (mapped.file.empty()) mapped.file = device + inode;
    mapped.writable = mapped.writable && rights[1] == 'w';
    if (rights[1] == 'w' && rights[3] == 's' && IsOnDisk(path)) mapped.writes_to_disk = true;
    at = last;
  }
  mapped.readable = at >= end;
  return mapped;
}

void RequireStillMapped(std::uintptr_t begin, const Registration& registration) {
  const Mapped now = Inspect(begin, registration.size);
  if (!now.readable || now.file != registration.file) Abort("memory was unmapped while registered");
}

auto FirstOverlap(DriverState& state, std::uintptr_t begin, std::size_t size) {
  auto found = state.registrations.lower_bound(begin + size);
  if (found == state.registrations.begin()) return state.registrations.end();
  --found;
  return found->first + found->second.size > begin ? found : state.registrations.end();
}

void Allocate(CUdeviceptr* pointer, std::size_t size) {
  Call call("cuMemAlloc");
  const int ordinal = Call::Context()->ordinal;
  call.Unsafe();
  Require(size > 0);
  // The extra page keeps an overrun out of the next allocation.
  *pointer = AddressOf(MapFresh(size + ::getpagesize(), PROT_NONE));
  call.state.allocations[*pointer] = {
      size, ordinal, static_cast<std::byte*>(MapFresh(size, PROT_READ | PROT_WRITE))};
}

// Unlike a real driver's, the host cannot read it.
void AllocateManaged(CUdeviceptr* pointer, std::size_t size, unsigned) {
  Allocate(pointer, size);
  Call("cuMemAllocManaged").state.allocations[*pointer].managed = true;
}

void AllocateOnHost(void** pointer, std::size_t size, unsigned) {
  Call call("cuMemHostAlloc");
  Call::Context();
  call.Unsafe();
  *pointer = MapFresh(size, PROT_READ | PROT_WRITE);
  call.state.registrations[AddressOf(*pointer)] = {.size = size, .allocated = true};
}

void Register(void* pointer, std::size_t size, unsigned flags) {
  Call call("cuMemHostRegister");
  CUcontext context = Call::Context();
  call.Unsafe();
  const std::uintptr_t begin = AddressOf(pointer);
  if (const auto other = FirstOverlap(call.state, begin, size);
      other != call.state.registrations.end()) {
    if (!other->second.allocated) RequireStillMapped(other->first, other->second);
    Require(false, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  }
  const bool read_only = (flags & CU_MEMHOSTREGISTER_READ_ONLY) != 0;
  const Mapped mapped = Inspect(begin, size);
  Require(size > 0 && size < kLargestRegistration && mapped.readable);
  Require(read_only || (mapped.writable && !mapped.writes_to_disk));
  call.state.registrations[begin] = {size,
                                     (flags & CU_MEMHOSTREGISTER_PORTABLE) != 0 ? nullptr : context,
                                     read_only, false, mapped.file};
  call.state.counts["registered bytes"] += static_cast<std::int64_t>(size);
}

void Unregister(void* pointer) {
  Call call("cuMemHostUnregister");
  Require(!ContextStack().empty(), CUDA_ERROR_INVALID_CONTEXT);
  call.Unsafe();
  const auto found = call.state.registrations.find(AddressOf(pointer));
  Require(found != call.state.registrations.end() && !found->second.allocated,
          CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
  if (found->second.copies > 0) Abort("memory was unregistered under a copy");
  RequireStillMapped(found->first, found->second);
  call.state.counts["registered bytes"] -= static_cast<std::int64_t>(found->second.size);
  call.state.registrations.erase(found);
}

// NOLINTNEXTLINE(readability-non-const-parameter): the signature is CUDA's.
void Attributes(unsigned count, CUpointer_attribute* asked, void** answers, CUdeviceptr pointer) {
  const Call call("cuPointerGetAttributes");
  const Allocation* const allocation =
      Resolve(call.state.allocations, pointer, 1) != nullptr
          ? &std::prev(call.state.allocations.upper_bound(pointer))->second
          : nullptr;
  const auto registration = FirstOverlap(call.state, pointer, 1);
  const bool pinned = registration != call.state.registrations.end();
  for (unsigned i = 0; i < count; ++i) {
    const auto answer = [&](auto value) { std::memcpy(answers[i], &value, sizeof value); };
    switch (asked[i]) {
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        answer(pinned ? int{CU_MEMORYTYPE_HOST} : 0);
        if (allocation != nullptr) answer(CU_MEMORYTYPE_DEVICE);
        break;
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        answer(allocation != nullptr ? allocation->ordinal : CU_DEVICE_INVALID);
        break;
      case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        answer(allocation != nullptr && allocation->managed ? 1 : 0);
        break;
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        answer(pinned ? registration->first : 0);
        break;
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        answer(pinned ? registration->second.size : 0);
        break;
      default:
        Require(false, CUDA_ERROR_NOT_SUPPORTED);
    }
  }
}

void Copy(Call& call, bool to_host, void* host, CUdeviceptr address, std::size_t size,
          CUstream handle) {
  CUstream stream = call.Stream(handle);
  Require(Resolve(call.state.allocations, address, size) != nullptr);
  CUstream_st::Work work;
  std::shared_ptr<std::vector<std::byte>> staged;
  const auto found = FirstOverlap(call.state, AddressOf(host), size);
  const bool pinned = found != call.state.registrations.end();
  if (pinned) {
    Registration& registration = found->second;
    Require(found->first <= AddressOf(host) &&
            AddressOf(host) + size <= found->first + registration.size);
    Require(registration.only_for == nullptr || registration.only_for == stream->context);
    Require(!to_host || !registration.read_only);
    ++registration.copies;
    work.end = [&registration] { --registration.copies; };
  } else if (!to_host) {
    const auto* const bytes = static_cast<const std::byte*>(host);
    staged = std::make_shared<std::vector<std::byte>>(size);
    host = std::memcpy(staged->data(), bytes, size);
  }
  std::byte* const device = Access(call, stream, address, size, !to_host, work);
  work.run = [to_host, host, device, size, staged] {
    std::memcpy(to_host ? host : device, to_host ? device : host, size);
    return CUDA_SUCCESS;
  };
  const Mark mark = call.Queue(stream, std::move(work));
  if (to_host && !pinned) call.Await(mark);
}

void CopyToDevice(CUdeviceptr to, const void* from, std::size_t size, CUstream stream) {
  Call call("cuMemcpyHtoDAsync");
  Copy(call, false, const_cast<void*>(from), to, size, stream);
}

void CopyToHost(void* to, CUdeviceptr from, std::size_t size, CUstream stream) {
  Call call("cuMemcpyDtoHAsync");
  Copy(call, true, to, from, size, stream);
}

void CopyOnDevices(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream handle) {
  Call call("cuMemcpyDtoDAsync");
  CUstream stream = call.Stream(handle);
  CUstream_st::Work work;
  const std::byte* const source = Access(call, stream, from, size, false, work);
  std::byte* const target = Access(call, stream, to, size, true, work);
  work.run = [=] {
    std::memcpy(target, source, size);
    return CUDA_SUCCESS;
  };
  call.Queue(stream, std::move(work));
}

void Fill(CUdeviceptr address, unsigned char value, std::size_t size, CUstream stream) {
  Call call("cuMemsetD8Async");
  std::byte* const bytes = Resolve(call.state.allocations, address, size);
  Require(bytes != nullptr);
  call.Queue(call.Stream(stream), {.run = [=] {
               std::memset(bytes, value, size);
               return CUDA_SUCCESS;
             }});
}

STAND_IN_ENTRY(cuMemAlloc, 3020, Allocate);
STAND_IN_ENTRY(cuMemAllocManaged, 6000, AllocateManaged);
STAND_IN_ENTRY(cuMemHostAlloc, 2020, AllocateOnHost);
STAND_IN_ENTRY(cuMemHostRegister, 6050, Register);
STAND_IN_ENTRY(cuMemHostUnregister, 4000, Unregister);
STAND_IN_ENTRY(cuPointerGetAttributes, 7000, Attributes);
STAND_IN_ENTRY(cuMemcpyHtoDAsync, 3020, CopyToDevice);
STAND_IN_ENTRY(cuMemcpyDtoHAsync, 3020, CopyToHost);
STAND_IN_ENTRY(cuMemcpyDtoDAsync, 3020, CopyOnDevices);
STAND_IN_ENTRY(cuMemsetD8Async, 3020, Fill);

}  // namespace
}  // namespace stand_in
