#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <future>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "conformance/fixture.h"
#include "device/cuda/context.h"

// Skips a test that injects faults or reads counters, which a real driver does not offer.
#define REQUIRE_STAND_IN() \
  if (!::tensorferry::testing::LoadDriver()) GTEST_SKIP() << "only the stand-in can do this"

// The application's side of a GPU.
namespace tensorferry::testing {

// Loads the stand-in, unless there is a real driver and GPU_DRIVER is not "stand-in". The library
// then finds it by its name. Returns whether it did. GPU_DRIVER=real makes a missing driver a
// failure.
bool LoadDriver();

// The stand-in's controls.
void FailCalls(const char* entry, CUresult result, int skip = 0, int times = 1 << 30);
void HoldDriver(const char* what, bool held = true);
void BreakContext(int ordinal);
std::int64_t DriverCount(const char* what);

// A stream of the application's.
class Stream {
 public:
  explicit Stream(int ordinal = 0);

  Device device() const { return {context_.ordinal(), stream_}; }

  // Device memory, which is overwritten once dropped.
  std::shared_ptr<std::byte> Allocate(std::uint64_t size) const;
  // These two return once they are done.
  void Upload(std::span<const std::byte> bytes, const void* to) const;
  void Download(const void* from, std::span<std::byte> bytes) const;
  // Only queues it.
  void Fill(const TensorRef& tensor, unsigned char value) const;
  void Synchronize() const;

  // As Placement::Put and PatternTensor, for use on this stream.
  TensorRef Put(TensorRef view, std::span<const std::byte> storage) const;
  TensorRef Pattern(std::uint64_t size, std::uint64_t seed, std::string name = "x") const;
  std::vector<std::byte> Bytes(const TensorRef& tensor) const;
  ::testing::AssertionResult Holds(const TensorRef& tensor, std::uint64_t seed) const;

 private:
  friend class Gate;

  const device::Context& context_;
  CUstream stream_ = nullptr;
};

// Holds up a stream, as a long kernel would, until it is opened or destroyed.
class Gate {
 public:
  explicit Gate(const Stream& stream);
  void Open() { opener_ = {}; }

 private:
  std::promise<void> opener_;
};

TensorOut OutOf(const TensorRef& tensor);

// Pinning, side streams and errors in a context are all process-wide, so each test wants its own
// process. ctest and the bundle's script give it that.
class GpuTest : public ::testing::Test {
 protected:
  // Undoes FailCalls and HoldDriver, so that they do not reach the next test of this process.
  void TearDown() override;

  // Sends and receives once each way, so that what the driver makes at first use exists. On a real
  // GPU making it may wait for a stream that a Gate holds.
  void WarmUp(Endpoint& sender, Endpoint& receiver) const;

  Sandbox node;
  Config config = node.config();
  Stream stream;
};

}  // namespace tensorferry::testing
