#include <algorithm>
#include <cstdlib>
#include <optional>

#include "base/text.h"
#include "cli/command.h"
#include "cli/terminal.h"
#include "diagnostics/common/echo.h"
#include "diagnostics/common/helpers.h"
#include "diagnostics/common/scratch_dir.h"
#include "diagnostics/common/subprocess.h"
#include "diagnostics/demo/messages.h"
#include "diagnostics/demo/process_pair.h"

namespace tensorferry::diagnostics::demo {
namespace {

constexpr std::uint64_t kSmallCap = 4 * kMiB;

struct Scene {
  std::string title;
  Config sender;
  Config receiver;
  bool fill_arena = false;
  bool two_nodes = false;
};

std::vector<Scene> Scenes(const Config& config) {
  Scene capped{"past the cap", config, config, true};
  capped.sender.arena_max = kSmallCap;
  capped.sender.on_full = OnFull::kSpill;
  // Here spilling is the point, and nothing to warn of.
  if (config.log_level == LogLevel::kWarning) capped.sender.log_level = LogLevel::kError;

  Scene tcp{.title = "over TCP", .sender = config, .receiver = config, .two_nodes = true};
  tcp.receiver.listen = "tcp://127.0.0.1:0";
  return {{"same node", config, config}, capped, tcp};
}

struct Report {
  std::vector<cli::Row> transfers = {{"SCENE", "MESSAGE", "PATH", "SIZE", "TIME", "RATE"}};
  std::vector<cli::Row> memory = {
      {"SENDER'S MEMORY", "ARENA CAP", "FRAGMENTATION", "PINNED", "SPILLS", "SPILLED"}};
  std::uint64_t verified_bytes = 0;
};

void RunScene(Scene scene, const std::vector<std::string>& files, Report& report) {
  const std::vector<std::string> labels = MessageSource::Labels(files);
  // Endpoints that share a run_dir are one node, and use shared memory even when they meet by TCP.
  std::optional<ScratchDir> other_node;
  if (scene.two_nodes) scene.receiver.run_dir = other_node.emplace(scene.receiver.shm_dir).path();
  ProcessPair pair(scene.sender, scene.receiver, files, scene.fill_arena);
  Transfer last;
  double fragmentation = 0;
  for (std::size_t i = 0; i < labels.size(); ++i) {
    pair.Move(i);  // The first time includes connecting, and growing the arena.
    last = pair.Move(i);
    const double rate = static_cast<double>(last.bytes) / base::Seconds(last.time) / 1e9;
    report.transfers.push_back({i == 0 ? scene.title : "", labels[i], last.path,
                                base::FormatBytes(last.bytes), cli::FormatTime(last.time),
                                fmt::format("{:.2f} GB/s", rate)});
    report.verified_bytes += 2 * last.bytes;
    fragmentation = std::max(fragmentation, last.fragmentation);
  }
  pair.Finish();
  report.memory.push_back({scene.title, base::FormatBytes(last.arena_limit_bytes),
                           fmt::format("{:.2f}", fragmentation),
                           base::FormatBytes(last.pinned_bytes), std::to_string(last.spills),
                           base::FormatBytes(last.spilled_bytes)});
}

void RunGatewayScene(Config config, Report& report) {
  constexpr std::int64_t kElements = 4 * kMiB;
  config.arena_max.reset();  // Four processes would each claim it.
  const TensorRef tensor = RandomTensors(1, {kElements}, 1).at(0);
  const std::string_view bytes(static_cast<const char*>(tensor.data),
                               ByteSize(tensor.dtype, tensor.shape));
  EchoPipeline echo(config);
  const EchoClient client(echo.supervisor().address());
  client.Echo(EchoClient::Method::kChunks, bytes);
  const Duration time = client.Echo(EchoClient::Method::kChunks, bytes);
  report.transfers.push_back(
      {"by the gateway", "3 echo stages and back", "gRPC", base::FormatBytes(bytes.size()),
       cli::FormatTime(time),
       fmt::format("{:.2f} GB/s", static_cast<double>(bytes.size()) / base::Seconds(time) / 1e9)});
  report.verified_bytes += 2 * bytes.size();
}

int RunDemo(const cli::Invocation& invocation) {
  const std::vector<std::string>& files = invocation.All("FILE");
  for (const std::string& path : files) const cli::InputFile readable(path);

  Report report;
  {
    const cli::ProgressBar bar;
    const std::vector<Scene> scenes = Scenes(PrivateConfig(invocation.config, "demo"));
    for (std::size_t i = 0; i < scenes.size(); ++i) {
      bar.Draw(static_cast<double>(i) / static_cast<double>(scenes.size()), scenes[i].title);
      RunScene(scenes[i], files, report);
    }
    bar.Draw(1, "by the gateway");
    RunGatewayScene(scenes[0].sender, report);
  }
  cli::PrintTable(report.transfers, 3);
  cli::PrintLine("");
  cli::PrintTable(report.memory, 1);
  cli::Print(
      "\nEach message went twice between processes. TIME is the second, from send to receipt.\n"
      "Up to 16 KiB rides inline with its descriptor; what the arena cannot hold goes by file.\n"
      "Every byte verified: {}.",
      base::FormatBytes(report.verified_bytes));
  return EXIT_SUCCESS;
}

cli::Command DemoCommand() {
  return {
      .name = "demo",
      .summary = "Move tensors between processes by shm, file, TCP and a gateway, and verify them",
      .examples = {"tensorferry demo", "tensorferry demo model.safetensors"},
      .parameters = {{"FILE", "", ".safetensors or .npy files. Default: generated bf16 tensors.",
                      cli::Arity::kAny}},
      .run = RunDemo};
}

const cli::Registration kDemoRegistration(DemoCommand);

}  // namespace
}  // namespace tensorferry::diagnostics::demo
