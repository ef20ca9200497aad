#include "cli/input_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "base/check.h"
#include "base/text.h"
#include "formats/detect.h"

namespace tensorferry::cli {
namespace {

// The file that is open, for the signal handler.
std::atomic<std::uintptr_t> guarded_start{0};
std::atomic<std::size_t> guarded_size{0};
std::atomic<const char*> guarded_complaint{nullptr};

void OnBusError(int signal, siginfo_t* info, void* /*context*/) {
  if (reinterpret_cast<std::uintptr_t>(info->si_addr) - guarded_start >= guarded_size) {
    std::signal(signal, SIG_DFL);
    std::raise(signal);
    return;
  }
  const char* complaint = guarded_complaint;
  [[maybe_unused]] const ssize_t written =
      ::write(STDERR_FILENO, complaint, std::strlen(complaint));
  ::_exit(EXIT_FAILURE);
}

struct stat StatusOf(const io::Fd& fd, const std::string& path) {
  struct stat status {};
  Require(::fstat(fd.get(), &status) == 0, "examine", path);
  if (!S_ISREG(status.st_mode)) {
    throw InvalidArgument(fmt::format(
        "cannot read {}: it is {}", base::Quote(path),
        S_ISDIR(status.st_mode) ? "a directory; name the files in it" : "not a regular file"));
  }
  return status;
}

}  // namespace

InputFile::FaultGuard::FaultGuard(formats::Bytes bytes, std::string complaint)
    : complaint_(std::move(complaint)) {
  TF_CHECK(guarded_complaint.exchange(complaint_.c_str()) == nullptr);
  guarded_start = reinterpret_cast<std::uintptr_t>(bytes.data());
  guarded_size = bytes.size();
  struct sigaction action {};
  action.sa_sigaction = OnBusError;
  action.sa_flags = SA_SIGINFO;
  ::sigaction(SIGBUS, &action, nullptr);
}

InputFile::FaultGuard::~FaultGuard() {
  guarded_size = 0;
  guarded_complaint = nullptr;
}

InputFile::InputFile(std::string path)
    : path_(std::move(path)),
      fd_(OpenFile(path_, O_RDONLY | O_NONBLOCK)),  // Opening a pipe would otherwise wait.
      opened_(StatusOf(fd_, path_)),
      mapping_(fd_, static_cast<std::size_t>(opened_.st_size), PROT_READ, path_),
      guard_(mapping_.bytes(),
             fmt::format("tensorferry: cannot read {}: it was cut short while in use, or its disk "
                         "failed\n",
                         base::Quote(path_))) {
  try {
    contents_ = formats::ParseFile(mapping_.bytes(), path_);
  } catch (const Corrupt& error) {
    throw Corrupt(fmt::format("cannot read {}: {}", base::Quote(path_), error.what()));
  }
}

std::uint64_t InputFile::nbytes() const {
  std::uint64_t total = 0;
  for (const TensorRef& tensor : contents_.tensors) total += formats::BytesOf(tensor).size();
  return total;
}

void InputFile::CheckUnchanged() const {
  const struct stat now = StatusOf(fd_, path_);
  if (now.st_size != opened_.st_size || now.st_mtim.tv_sec != opened_.st_mtim.tv_sec ||
      now.st_mtim.tv_nsec != opened_.st_mtim.tv_nsec) {
    throw Corrupt(fmt::format("{} changed while in use, so its message may mix old and new bytes",
                              base::Quote(path_)));
  }
}

}  // namespace tensorferry::cli
