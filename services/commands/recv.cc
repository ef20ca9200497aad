#include <algorithm>
#include <cstdlib>
#include <deque>
#include <utility>

#include "base/clock.h"
#include "base/text.h"
#include "cli/command.h"
#include "cli/output_dir.h"
#include "cli/settings.h"
#include "cli/stop.h"
#include "cli/terminal.h"
#include "formats/safetensors.h"

namespace tensorferry::cli {
namespace {

constexpr std::size_t kMostNotes = 5;
// A sender that never pauses must not keep the program from ending.
constexpr Duration kDrainTime = std::chrono::seconds(2);

class Receiver {
 public:
  explicit Receiver(const Invocation& invocation)
      : count_(invocation.Count("--count")),
        out_(invocation.Get("--out")),
        endpoint_(StartService(invocation.Get("NAME"), invocation)) {}

  int Run() {
    Print("listening at {}", endpoint_.address());
    if (const std::string metrics = endpoint_.metrics_address(); !metrics.empty()) {
      Print("metrics at http://{}/metrics", metrics);
    }
    try {
      while (!Done() && AwaitReadable(endpoint_.fileno())) {
        if (Take()) SaveTaken();
      }
      Drain();
      Close();
      SaveTaken();
    } catch (const std::exception&) {
      Close();
      ReportUnwritten();
      throw;
    }
    ReportUnwritten();
    if (count_ && !Done()) throw Stopped();
    if (gaps_ == 0) return EXIT_SUCCESS;
    Complain("wrote {}, with {} in what was sent", FormatCount(written_, "message"),
             FormatCount(gaps_, "gap"));
    return EXIT_FAILURE;
  }

 private:
  bool Done() const { return count_ && written_ == *count_; }

  // Moves one message to `taken_`, or reports one gap. False if the inbox is empty.
  bool Take() {
    try {
      std::optional<Message> message = endpoint_.TryRecv();
      if (!message) return false;
      taken_.push_back(std::move(*message));
    } catch (const Closed&) {
      throw;
    } catch (const Error& gap) {
      Complain("{}: {}", ToString(gap.code()), gap.what());
      ++gaps_;
    }
    return true;
  }

  // Takes what the inbox holds, up to the count. Messages outlive the endpoint, and writing them
  // after it has closed lets no more arrive meanwhile.
  void Drain() {
    const base::Time deadline = base::Clock::now() + kDrainTime;
    while (!(count_ && written_ + taken_.size() >= *count_) && Take() &&
           base::Clock::now() < deadline) {
    }
  }

  // This tells the senders of whatever is still in the inbox.
  void Close() {
    if (std::exchange(closed_, true)) return;
    const auto unread = static_cast<std::uint64_t>(endpoint_.stats().at("inbox_messages"));
    endpoint_.Close();
    if (unread != 0) Complain("left {} unread", FormatCount(unread, "message"));
  }

  void SaveTaken() {
    for (; !taken_.empty() && !Done(); taken_.pop_front(), ++written_) Save(taken_.front());
  }

  void Save(const Message& message) {
    formats::Contents contents{.meta = message.meta()};
    for (const Tensor& tensor : message.tensors()) contents.tensors.push_back(tensor.Ref());
    const formats::EncodedFile file = formats::EncodeSafetensors(contents);
    const std::string path = out_.Add(file.parts);

    std::string line =
        fmt::format("{}: {}, {} from {} via {}", base::Printable(path),
                    FormatCount(message.size(), "tensor"), base::FormatBytes(message.nbytes()),
                    base::Quote(message.sender().name), ToString(message.path()));
    if (!message.request_id().empty()) line += ", request " + base::Quote(message.request_id());
    if (!message.key().empty()) line += ", key " + base::Quote(message.key());
    PrintLine(line);
    for (std::size_t i = 0; i < std::min(file.notes.size(), kMostNotes); ++i) {
      Complain("{}: {}", path, file.notes[i]);
    }
    if (file.notes.size() > kMostNotes) {
      Complain("{}: and {} more such, all in its metadata", path, file.notes.size() - kMostNotes);
    }
  }

  void ReportUnwritten() const {
    if (taken_.empty()) return;
    std::uint64_t bytes = 0;
    for (const Message& message : taken_) bytes += message.nbytes();
    Complain("received but did not write {} of {}", FormatCount(taken_.size(), "message"),
             base::FormatBytes(bytes));
  }

  std::optional<std::uint64_t> count_;
  OutputDir out_;
  Endpoint endpoint_;
  std::deque<Message> taken_;
  std::uint64_t written_ = 0;
  std::uint64_t gaps_ = 0;
  bool closed_ = false;
};

Command RecvCommand() {
  return {
      .name = "recv",
      .summary = "Receive messages, and write each as a .safetensors file",
      .examples =
          {"tensorferry recv decode --out received",
           "tensorferry recv decode --out received --count 2 --listen tcp://127.0.0.1:7000"},
      .parameters = {{"NAME", "", "This endpoint's name, which senders on this node use.",
                      Arity::kRequired},
                     {"--out", "DIR",
                      "Write DIR/000001.safetensors and so on, after any that are there already.",
                      Arity::kRequired},
                     {"--count", "N", "Exit after N messages. Default: at SIGINT or SIGTERM."}},
      .kind = Kind::kService,
      .run = [](const Invocation& invocation) { return Receiver(invocation).Run(); }};
}

const Registration kRecvRegistration(RecvCommand);

}  // namespace
}  // namespace tensorferry::cli
