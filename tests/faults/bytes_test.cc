// What arrives is what was sent.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "faults/fixture.h"
#include "support/sanitizers.h"

namespace tensorferry::testing {
namespace {

using Bytes = OnEveryPath;
ON_EVERY_PATH(Bytes);

TEST_P(Bytes, TheSourceMayBeOverwrittenBeforeTheReceiverHasRun) {
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  sender.Deliver(receiver.address());
  receiver.Receive();

  for (const std::uint64_t size : {std::uint64_t{128}, 64 * kKiB, 9 * kMiB}) {
    receiver.Stop();
    sender.Run([size, to = receiver.address()](Self& self) {
      for (const bool blocking : {true, false}) {
        const TensorRef source = PatternTensor(size, blocking ? 0 : 1);
        const Delivery delivery = self->Send(to.str(), {source}, {.blocking = blocking});
        if (!blocking) delivery.WaitStaged();
        std::memset(const_cast<void*>(source.data), 0xee, size);
      }
    });
    receiver.Continue();
    EXPECT_EQ(receiver.Receive({.size = size, .count = 2}), size < kKiB ? Path::kInline : path());
  }
}

// A sanitizer's shadow of these bytes would not fit.
#ifndef UNDER_SANITIZER
// The pattern repeats at a distance that divides no power of two, so an offset that wraps shows.
constexpr std::uint64_t kPeriod = 65 * kMiB;
constexpr std::uint64_t kHugeSize = 4 * kGiB + 3 * kMiB + 1;

// One period of memory, mapped again and again.
const void* MapHugeSource() {
  const io::Fd file = io::Fd::Open([] { return ::memfd_create("period", 0); });
  RequireCall(::ftruncate(file.get(), kPeriod) == 0, "ftruncate");
  auto* source = static_cast<std::byte*>(
      ::mmap(nullptr, kHugeSize + kPeriod, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  RequireCall(source != MAP_FAILED, "mmap");
  for (std::uint64_t offset = 0; offset < kHugeSize; offset += kPeriod) {
    RequireCall(::mmap(source + offset, kPeriod, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                       file.get(), 0) != MAP_FAILED,
                "mmap");
  }
  FillPattern({source, kPeriod}, 0);
  return source;
}

TEST_P(Bytes, AMessagePastFourGibibytesArrivesIntact) {
  REQUIRE_PRIVILEGE(CanMount(), "mount a tmpfs");
  for (Sandbox* each : {&node, &other_node}) each->shm.MountTmpfs(10 * kGiB);
  sending.send_timeout = receiving.send_timeout = 120s;
  SetPeerTimeout(kLongPeerTimeout);
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);

  sender.Run([to = receiver.address()](Self& self) {
    const TensorRef huge{"huge", MapHugeSource(), kUInt8, {kHugeSize}};
    self->Send(to.str(), {huge, PatternTensor(kKiB, 1, "after")}).Wait();
  });
  const Path taken = receiver.Run([](Self& self) {
    const Message message = self->Recv();
    const std::span<const std::byte> bytes = message["huge"].bytes();
    EXPECT_EQ(bytes.size(), kHugeSize);
    for (std::uint64_t offset = 0; offset < bytes.size(); offset += kPeriod) {
      const std::uint64_t size = std::min(kPeriod, bytes.size() - offset);
      EXPECT_TRUE(HasPattern(bytes.subspan(offset, size), size, 0)) << "from " << offset;
    }
    EXPECT_TRUE(HasPattern(message["after"].bytes(), kKiB, 1));
    return message.path();
  });
  EXPECT_EQ(taken, path());
}
#endif

}  // namespace
}  // namespace tensorferry::testing
