#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "cli/system.h"
#include "diagnostics/bench/contender.h"

namespace tensorferry::diagnostics::bench {

// A memfd is the same memory as a file in `shm_dir`, but is not limited by that directory's size.
io::Fd ShareMemory(const Side& side, std::uint64_t bytes) {
  if (!side.leads) {
    std::string path;
    side.other.Read(path);
    return cli::OpenFile(path, O_RDWR);
  }
  io::Fd fd = io::Fd::Open([] { return ::memfd_create("bench", MFD_CLOEXEC); });
  cli::Require(fd && ::fallocate(fd.get(), 0, 0, static_cast<off_t>(bytes)) == 0,
               "reserve shared memory");
  side.other.Write(
      fmt::format("{}/fd/{}", std::filesystem::canonical("/proc/self").native(), fd.get()));
  return fd;
}

namespace {

// The floor: only the copy is timed. The other process reads it afterwards, as it does for the
// rest, so that all meet their caches in the same state.
class ViaMemcpy final : public Contender {
 public:
  ViaMemcpy(const Side& side, const Workload& workload)
      : other_(side.other),
        workload_(workload),
        fd_(ShareMemory(side, workload.bytes())),
        shared_(fd_, workload.bytes(), PROT_READ | PROT_WRITE, "shared memory") {
    if (side.leads) std::memset(shared_.bytes().data(), 0, shared_.bytes().size());
  }

  std::optional<base::Time> Send(const Payload& payload) override {
    std::byte* to = shared_.bytes().data();
    for (const TensorRef& tensor : payload.tensors()) {
      std::memcpy(to, tensor.data, workload_.tensor_bytes);
      to += workload_.tensor_bytes;
    }
    const base::Time copied = base::Clock::now();
    other_.Write("copied");
    return copied;
  }

  void Receive() override { other_.Await(); }

  std::vector<formats::Bytes> Received() const override {
    std::vector<formats::Bytes> parts;
    for (std::uint64_t at = 0; at < workload_.bytes(); at += workload_.tensor_bytes) {
      parts.emplace_back(shared_.bytes().subspan(at, workload_.tensor_bytes));
    }
    return parts;
  }

 private:
  const ControlSocket& other_;
  Workload workload_;
  io::Fd fd_;
  cli::Mapping shared_;
};

}  // namespace

std::unique_ptr<Contender> MakeMemcpy(const Side& side, const Workload& workload) {
  return std::make_unique<ViaMemcpy>(side, workload);
}

}  // namespace tensorferry::diagnostics::bench
