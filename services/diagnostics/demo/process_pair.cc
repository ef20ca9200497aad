#include "diagnostics/demo/process_pair.h"

#include <cstdlib>
#include <optional>

#include "cli/command.h"
#include "diagnostics/common/helpers.h"
#include "diagnostics/demo/messages.h"

namespace tensorferry::diagnostics::demo {
namespace {

constexpr const char* kSender = "demo-sender";
constexpr const char* kReceiver = "demo-receiver";

void FaultIn(formats::Bytes bytes) {
  const volatile std::byte* data = bytes.data();
  for (std::size_t at = 0; at < bytes.size(); at += 4 * kKiB) {
    [[maybe_unused]] const std::byte read = data[at];
  }
}

int RunSender(const cli::Invocation& invocation) {
  const ControlSocket parent = ControlSocket::ToParent();
  Endpoint endpoint("sender", invocation.config);
  std::optional<Buffer> filler;
  if (invocation.Has("--fill-arena")) {
    const auto cap = static_cast<std::int64_t>(invocation.config.arena_max.value_or(0));
    filler = endpoint.Empty({cap}, kUInt8);
  }
  std::string to;
  MessageSource source(invocation.All("FILE"));
  for (std::size_t index = 0; parent.TryRead(index, to);) {
    source.Load(index);
    // Reading a file is not what is timed.
    for (const TensorRef& tensor : source.contents().tensors) FaultIn(formats::BytesOf(tensor));
    AwaitReleases(endpoint);
    const base::Time start = base::Clock::now();
    endpoint.Send(to, source.contents().tensors, {.meta = source.contents().meta})
        .Wait(Duration::max());
    const auto stats = endpoint.stats();
    parent.Write(Ticks(start), stats.at("arena_limit_bytes"), stats.at("arena_fragmentation_ratio"),
                 stats.at("pinned_bytes"), stats.at("spills_total"),
                 stats.at("spilled_bytes_total"));
  }
  endpoint.Close();
  return EXIT_SUCCESS;
}

int RunReceiver(const cli::Invocation& invocation) {
  const ControlSocket parent = ControlSocket::ToParent();
  Endpoint endpoint("receiver", invocation.config);
  MessageSource source(invocation.All("FILE"));
  for (std::size_t index = 0; parent.TryRead(index);) {
    source.Load(index);
    parent.Write(endpoint.address());
    std::optional<Message> message;
    while (!(message = endpoint.TryRecv({.timeout = std::chrono::milliseconds(100)}))) {
      if (parent.closed()) return EXIT_SUCCESS;
    }
    const base::Time receipt = base::Clock::now();
    // The sender takes its figures meanwhile.
    if (std::string word; !parent.TryRead(word)) break;
    source.Verify(*message);
    parent.Write(Ticks(receipt), ToString(message->path()), message->nbytes());
  }
  return EXIT_SUCCESS;
}

cli::Command Describe(const char* name, int (*run)(const cli::Invocation&)) {
  return {.name = name,
          .summary = "A process of the demo",
          .examples = {"tensorferry demo"},
          .parameters = {{"FILE", "", "", cli::Arity::kAny}, {"--fill-arena"}},
          .kind = cli::Kind::kSubprocess,
          .run = run};
}

cli::Command DescribeSender() { return Describe(kSender, RunSender); }
cli::Command DescribeReceiver() { return Describe(kReceiver, RunReceiver); }

const cli::Registration kSenderRegistration(DescribeSender);
const cli::Registration kReceiverRegistration(DescribeReceiver);

std::vector<std::string> Arguments(std::vector<std::string> files, bool fill_arena) {
  // A file's name may start with a dash.
  for (std::string& path : files) path.insert(0, path.starts_with('/') ? "" : "./");
  if (fill_arena) files.emplace_back("--fill-arena");
  return files;
}

}  // namespace

ProcessPair::ProcessPair(const Config& sender, const Config& receiver,
                         const std::vector<std::string>& files, bool fill_arena)
    : receiver_(kReceiver, receiver, Arguments(files, false)),
      sender_(kSender, sender, Arguments(files, fill_arena)) {}

Transfer ProcessPair::Move(std::size_t index) {
  std::string address;
  receiver_.control().Write(index);
  receiver_.Read(address);

  Transfer transfer;
  std::int64_t start = 0;
  sender_.control().Write(index, address);
  sender_.Read(start, transfer.arena_limit_bytes, transfer.fragmentation, transfer.pinned_bytes,
               transfer.spills, transfer.spilled_bytes);

  std::int64_t receipt = 0;
  receiver_.control().Write("verify");
  receiver_.Read(receipt, transfer.path, transfer.bytes);
  transfer.time = Duration(receipt - start);
  return transfer;
}

void ProcessPair::Finish() {
  sender_.Finish();
  receiver_.Finish();
}

}  // namespace tensorferry::diagnostics::demo
