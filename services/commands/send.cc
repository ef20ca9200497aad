#include <algorithm>
#include <cstdlib>
#include <future>

#include "base/clock.h"
#include "base/text.h"
#include "cli/command.h"
#include "cli/input_file.h"
#include "cli/stop.h"
#include "cli/terminal.h"
#include "tensorferry/endpoint.h"

namespace tensorferry::cli {
namespace {

constexpr Duration kRedrawTime = std::chrono::milliseconds(50);

// Reading every header first keeps a bad file from leaving half a batch sent.
std::uint64_t TotalBytes(const std::vector<std::string>& paths) {
  std::uint64_t total = 0;
  for (const std::string& path : paths) total += InputFile(path).nbytes();
  return total;
}

class Sender {
 public:
  explicit Sender(const Invocation& invocation)
      : to_(invocation.Get("TO")),
        paths_(invocation.All("FILE")),
        total_(TotalBytes(paths_)),
        endpoint_(invocation.Has("--name") ? invocation.Get("--name") : "", invocation.config) {}

  int Run() {
    for (const std::string& path : paths_) {
      ThrowIfStopRequested();
      const InputFile file(path);
      const base::Time start = base::Clock::now();
      Deliver(path, file);
      file.CheckUnchanged();
      delivered_ += file.nbytes();
      Print("{}: {}, {} delivered to {} in {}", base::Printable(path),
            FormatCount(file.contents().tensors.size(), "tensor"), base::FormatBytes(file.nbytes()),
            base::Quote(to_), FormatTime(base::Clock::now() - start));
    }
    endpoint_.Close();
    return EXIT_SUCCESS;
  }

 private:
  // Another thread does the waiting, so that this one can draw and heed signals.
  void Deliver(const std::string& path, const InputFile& file) {
    std::future<void> delivery = std::async(std::launch::async, [&] {
      const formats::Contents& contents = file.contents();
      // A slow link may take any time. A dead one ends the wait with PeerLost.
      endpoint_.Send(to_, contents.tensors, {.meta = contents.meta}).Wait(Duration::max());
    });
    try {
      const ProgressBar bar;
      do {
        Draw(bar, path, file.nbytes());
      } while (delivery.wait_for(kRedrawTime) != std::future_status::ready && !Abandon());
      delivery.get();
    } catch (const Error& error) {
      if (!StopRequested()) {
        Error(error.code(), fmt::format("cannot send {}: {}", base::Quote(path), error.what()))
            .Raise();
      }
      Complain("{} is not known to have been delivered", base::Quote(path));
      throw Stopped();
    }
  }

  // Once a stop has been requested, ends the send that is under way.
  bool Abandon() {
    if (StopRequested()) endpoint_.Close(Duration::zero());
    return StopRequested();
  }

  void Draw(const ProgressBar& bar, const std::string& path, std::uint64_t size) const {
    const std::vector<PeerStatus> peers = endpoint_.peers();
    const bool up = std::any_of(peers.begin(), peers.end(), [](const auto& one) { return one.up; });
    const auto counted = static_cast<std::uint64_t>(endpoint_.stats()["sent_bytes_total"]);
    const std::uint64_t sent = std::clamp(counted, delivered_, delivered_ + size);
    bar.Draw(static_cast<double>(sent) / static_cast<double>(std::max<std::uint64_t>(total_, 1)),
             fmt::format("{} of {}  {}", base::FormatBytes(sent), base::FormatBytes(total_),
                         up ? base::Printable(path) : "waiting for " + base::Quote(to_)));
  }

  std::string to_;
  std::vector<std::string> paths_;
  std::uint64_t total_;
  std::uint64_t delivered_ = 0;
  Endpoint endpoint_;
};

Command SendCommand() {
  return {.name = "send",
          .summary = "Send .safetensors and .npy files, each as one message",
          .examples = {"tensorferry send decode model.safetensors hidden.npy",
                       "tensorferry send tcp://127.0.0.1:7000 model.safetensors hidden.npy"},
          .parameters = {{"TO", "", "A name on this node, or an address.", Arity::kRequired},
                         {"FILE", "", "The tensor of a .npy file is named after the file's stem.",
                          Arity::kSome},
                         {"--name", "NAME", "This endpoint's name. Default: a unique one."}},
          .run = [](const Invocation& invocation) { return Sender(invocation).Run(); }};
}

const Registration kSendRegistration(SendCommand);

}  // namespace
}  // namespace tensorferry::cli
