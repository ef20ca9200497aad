// What the driver says of the GPUs.

#include <array>

#include "device/cuda/context.h"
#include "device/device_segment.h"

namespace tensorferry::device {

std::vector<Gpu> ListGpus() {
  const Driver& driver = LoadedDriver();
  int count = 0;
  driver.call_cuDeviceGetCount(&count);
  std::vector<Gpu> gpus(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    Gpu& gpu = gpus[ordinal];
    CUuuid uuid{};
    std::array<char, 256> name{};
    std::array<char, 32> address{};
    int shares = 0;
    driver.call_cuDeviceGetUuid(&uuid, ordinal);
    driver.call_cuDeviceGetName(name.data(), name.size() - 1, ordinal);
    driver.call_cuDeviceGetPCIBusId(address.data(), address.size() - 1, ordinal);
    driver.call_cuDeviceGetAttribute(
        &shares, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, ordinal);
    gpu = {std::string(uuid.bytes, sizeof uuid.bytes), name.data(), address.data(), shares != 0};
    for (int other = 0; other < count; ++other) {
      int reads = 1;
      if (other != ordinal &&
          driver.call_cuDeviceCanAccessPeer(&reads, ordinal, other) != CUDA_SUCCESS)
        reads = 0;
      gpu.reads.push_back(reads != 0);
    }
  }
  return gpus;
}

}  // namespace tensorferry::device
