#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "cli/system.h"
#include "diagnostics/bench/contender.h"

namespace tensorferry::diagnostics::bench {
namespace {

// The floor for two processes that sleep: a box each way, with a counter on its first line.
class ViaFutex final : public Contender {
 public:
  ViaFutex(const Side& side, const Workload& workload)
      : size_(workload.bytes()),
        fd_(ShareMemory(side, 2 * (kLine + size_))),
        shared_(fd_, 2 * (kLine + size_), PROT_READ | PROT_WRITE, "shared memory"),
        out_(shared_.bytes().data() + (side.leads ? 0 : kLine + size_)),
        in_(shared_.bytes().data() + (side.leads ? kLine + size_ : 0)),
        received_(size_) {}

  std::optional<base::Time> Send(const Payload& payload) override {
    std::memcpy(out_ + kLine, payload.tensors()[0].data, size_);
    ++CounterOf(out_);
    ::syscall(SYS_futex, out_, FUTEX_WAKE, 1);
    return std::nullopt;
  }

  void Receive() override {
    const timespec timeout{.tv_sec = kWaitTimeout / std::chrono::seconds(1)};
    while (CounterOf(in_) == seen_) {
      if (::syscall(SYS_futex, in_, FUTEX_WAIT, seen_, &timeout) != 0 && errno == ETIMEDOUT)
        throw Timeout("the other process does not answer");
    }
    ++seen_;
    std::memcpy(received_.data(), in_ + kLine, size_);
  }

  std::vector<formats::Bytes> Received() const override { return {received_}; }

 private:
  static constexpr std::uint64_t kLine = 64;

  static std::atomic_ref<std::uint32_t> CounterOf(std::byte* box) {
    return std::atomic_ref(*reinterpret_cast<std::uint32_t*>(box));
  }

  std::uint64_t size_;
  io::Fd fd_;
  cli::Mapping shared_;
  std::byte* out_;
  std::byte* in_;
  std::uint32_t seen_ = 0;
  std::vector<std::byte> received_;
};

}  // namespace

std::unique_ptr<Contender> MakeFutex(const Side& side, const Workload& workload) {
  return std::make_unique<ViaFutex>(side, workload);
}

}  // namespace tensorferry::diagnostics::bench
