#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "base/text.h"
#include "cli/system.h"
#include "diagnostics/bench/contender.h"

namespace tensorferry::diagnostics::bench {
namespace {

// A file for each tensor in `shm_dir`: written, announced on a Unix socket, read and unlinked. The
// receiver's buffers are reused.
class ViaFiles final : public Contender {
 public:
  ViaFiles(const Side& side, const Workload& workload) : side_(side), workload_(workload) {
    for (std::size_t i = 0; i < workload.tensors; ++i) {
      paths_.push_back(fmt::format("{}/tensor-{}", side.scratch, i));
      if (!side.leads || workload.pattern == Pattern::kRoundTrip) {
        buffers_.emplace_back(workload.tensor_bytes);
      }
    }
  }

  std::string SkipReason() const override {
    // The arena may come to take half of the directory.
    const std::uint64_t room = std::filesystem::space(side_.scratch).available / 2;
    if (workload_.bytes() <= room) return {};
    return fmt::format("shm_dir has only {} to spare", base::FormatBytes(room));
  }

  std::optional<base::Time> Send(const Payload& payload) override {
    for (std::size_t i = 0; i < paths_.size(); ++i) {
      cli::WriteAll(cli::OpenFile(paths_[i], O_WRONLY | O_CREAT | O_EXCL),
                    formats::BytesOf(payload.tensors()[i]), paths_[i]);
    }
    side_.other.Write("written");
    return std::nullopt;
  }

  void Receive() override {
    side_.other.Await();
    for (std::size_t i = 0; i < paths_.size(); ++i) {
      const io::Fd fd = cli::OpenFile(paths_[i], O_RDONLY);
      cli::Require(::read(fd.get(), buffers_[i].data(), buffers_[i].size()) >= 0 &&
                       ::unlink(paths_[i].c_str()) == 0,
                   "read", paths_[i]);
    }
  }

  std::vector<formats::Bytes> Received() const override {
    return {buffers_.begin(), buffers_.end()};
  }

 private:
  const Side& side_;
  Workload workload_;
  std::vector<std::string> paths_;
  std::vector<std::vector<std::byte>> buffers_;
};

}  // namespace

std::unique_ptr<Contender> MakeFiles(const Side& side, const Workload& workload) {
  return std::make_unique<ViaFiles>(side, workload);
}

}  // namespace tensorferry::diagnostics::bench
