#include "faults/fixture.h"

#include <algorithm>
#include <filesystem>

#include "io/kernel_files.h"
#include "io/run_dir.h"

namespace tensorferry::testing {
namespace {

std::string ProcFile(const Worker& worker, const char* name) {
  return "/proc/" + std::to_string(worker.pid()) + '/' + name;
}

}  // namespace

Faults::Faults(bool has_own_network) {
  if (has_own_network) CanIsolate();
}

void Faults::Use(Path path) {
  if (path == Path::kFile) sending.paths = {Path::kFile, Path::kInline};
  if (path != Path::kInline) return;
  receiving = other_node.config();
  receiving.listen = kAnyPort;
}

void Faults::Shrink(std::uint64_t bytes) {
  node.shm.MountTmpfs(bytes);
  node.spill.MountTmpfs(bytes);
}

void Faults::SetPeerTimeout(Duration timeout) {
  sending.peer_timeout = receiving.peer_timeout = timeout;
}

void Faults::KeepThePort(const Worker& receiver) {
  if (!receiving.listen.empty()) receiving.listen = receiver.address().str();
}

std::vector<std::string> Faults::RunDirFiles() const {
  std::vector<std::string> files = io::RunDir(node.config()).List();
  std::sort(files.begin(), files.end());
  return files;
}

::testing::AssertionResult Drains(Worker& worker) { return worker.Reaches("arena_live_slots", 0); }

void ExpectToWork(Worker& sender, Worker& receiver) {
  const Batch batch{.first = 7000, .count = 2};
  sender.Run([batch, to = receiver.address()](Self& self) { self.Send(to.str(), batch).Wait(); });
  receiver.Receive(batch);
  receiver.Run([](Self& self) { EXPECT_FALSE(self->TryRecv().has_value()); });
}

std::uint64_t StatusBytes(const Worker& worker, const char* field) {
  return io::Field(io::ReadText(ProcFile(worker, "status")), field).value();
}

std::size_t OpenDescriptors(const Worker& worker) {
  return std::distance(std::filesystem::directory_iterator(ProcFile(worker, "fd")), {});
}

std::size_t MappedSegments(const Worker& worker) {
  const std::string maps = io::ReadText(ProcFile(worker, "maps"));
  const auto lines = io::Split(maps, '\n');
  return std::count_if(lines.begin(), lines.end(), [](std::string_view line) {
    return line.find("/tensorferry-test-") != std::string_view::npos;
  });
}

}  // namespace tensorferry::testing
