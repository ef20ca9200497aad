#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "device/transfer.h"
#include "endpoint/tensors/parallel_copier.h"
#include "protocol/messages.h"
#include "tensorferry/endpoint.h"

// From a caller's tensors to one payload.
namespace tensorferry::internal {

// Checks a message against the limits, and lays it out. Throws InvalidArgument.
std::shared_ptr<protocol::MessageHeader> Describe(TensorList tensors, const std::string& request_id,
                                                  const std::string& key, const std::string& meta);

// Copies one message's tensors to their places.
class Packer {
 public:
  // For a payload that travels while it is staged.
  struct Progress {
    std::function<void()> on_start;                // The rest is a plain copy, from front to back.
    std::function<void(std::uint64_t)> on_staged;  // The first so many bytes. From any thread.
  };

  // Make it on the caller's thread: tensors on GPUs are read after the work that their streams hold
  // at this moment. `header` must outlive it.
  Packer(TensorList tensors, const protocol::MessageHeader& header, ParallelCopier& copier);

  // Whether Pack may wait.
  bool uses_device() const { return transfer_ != nullptr; }

  // The GPU in whose device arena the message may be staged: it is large, and is all there but for
  // a few host tensors.
  std::optional<int> gpu() const { return gpu_; }

  // Returns once every byte is in place. The padding is zeroed, since it may cross the network. If
  // it throws, the payload and the tensors' owners are held for as long as a GPU may touch them.
  void Pack(TensorList tensors, const protocol::Region& payload, const device::WaitLimit& waiting,
            const Progress& progress = {});

 private:
  void PackHostTensors(TensorList tensors, std::byte* payload, const Progress& progress) const;
  void UploadHostTensors(TensorList tensors, const protocol::Region& payload,
                         const device::WaitLimit& waiting) const;
  void AwaitDevices(device::Completion& completion, const device::WaitLimit& waiting,
                    const Progress& progress) const;

  const protocol::MessageHeader& header_;
  ParallelCopier& copier_;
  std::unique_ptr<device::Transfer> transfer_;
  std::optional<int> gpu_;
};

// xxh3 of all that the receiver is shown, wherever in the payload the tensors lie. From 1 MiB it
// can be interrupted, so it must be called without the lock.
std::uint64_t Checksum(const protocol::MessageHeader& header, const protocol::Region& payload);

}  // namespace tensorferry::internal
