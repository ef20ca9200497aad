#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "io/fd.h"
#include "tensorferry/tensor.h"

namespace tensorferry::device {

// One block of GPU memory that several processes map. It lives until the last of them has let go,
// even if its maker has died. Any thread may drop the last reference: a background thread unmaps.
class DeviceSegment {
 public:
  // What another process needs, beside the file descriptor.
  struct Description {
    std::uint64_t id = 0;  // Never that of a host segment.
    std::string uuid;      // Of its GPU.
    std::uint64_t size = 0;
  };

  // Both are slow, and throw ConfigError or DeviceError. The size is rounded down to what the
  // driver takes. An import is read-only, and is read through the GPU `reader`, or else its own.
  static std::shared_ptr<DeviceSegment> Create(int ordinal, std::uint64_t size);
  static std::shared_ptr<DeviceSegment> Import(const io::Fd& file, Description description,
                                               std::optional<int> reader);

  // The one that is mapped at `address`, or null.
  static std::shared_ptr<DeviceSegment> Containing(const void* address);

  DeviceSegment(const DeviceSegment&) = delete;
  DeviceSegment& operator=(const DeviceSegment&) = delete;
  virtual ~DeviceSegment() = default;

  const Description& description() const { return description_; }
  int ordinal() const { return ordinal_; }
  std::byte* data() const { return data_; }  // The host cannot read it.
  int fd() const { return file_.get(); }     // Only its maker has one.

  // Whether that GPU can read it. The first call for each GPU grants the access.
  virtual bool AllowReads(int ordinal) = 0;
  // Copies part of it to the host, and waits for that. Throws DeviceError.
  virtual void Download(const std::byte* from, std::span<std::byte> to) = 0;

 protected:
  DeviceSegment() = default;
  // Makes a mapped segment known to Containing.
  static std::shared_ptr<DeviceSegment> Share(std::unique_ptr<DeviceSegment> segment);

  Description description_;
  int ordinal_ = 0;
  std::byte* data_ = nullptr;
  io::Fd file_;
};

// A GPU that this process sees.
struct Gpu {
  std::string uuid;
  std::string name;
  std::string pci_address;
  bool shares_memory = false;  // With other processes, by a file descriptor.
  std::vector<bool> reads;     // By ordinal: whether it can read that GPU's memory.
};

// By ordinal. It makes no context. Throws ConfigError without a driver.
std::vector<Gpu> ListGpus();

// A stream that has no work, for tensors that are ready. Throws ConfigError or DeviceError.
Device IdleStream(int ordinal);

}  // namespace tensorferry::device
