#include "inspect/node_reports.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <set>

#include "io/run_dir.h"
#include "transport/address.h"
#include "transport/sockets.h"

namespace tensorferry::inspect {
namespace {

constexpr auto kTimeToAnswer = std::chrono::milliseconds(500);

bool ReadReport(const io::Fd& socket, base::Time deadline, Report& report) {
  pollfd readable{socket.get(), POLLIN, 0};
  const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(deadline - base::Clock::now());
  if (!socket || ::poll(&readable, 1, std::max(static_cast<int>(timeout.count()), 0)) <= 0)
    return false;
  std::string packet(256 * kKiB, '\0');
  const ssize_t size = ::recv(socket.get(), packet.data(), packet.size(), MSG_DONTWAIT);
  return size > 0 && report.ParseFromArray(packet.data(), static_cast<int>(size));
}

}  // namespace

NodeReports NodeReports::Take(const Config& config) {
  const io::RunDir run_dir(config);
  NodeReports node{run_dir.path(), base::Clock::now()};
  std::map<std::string, io::Fd> calls;
  for (const std::string& file : run_dir.List()) {
    if (file.ends_with(transport::kReportSuffix))
      calls[file.substr(0, file.find('.'))] = transport::ConnectUnix(run_dir, file);
  }
  for (const auto& [stem, socket] : calls) {
    if (Report report; ReadReport(socket, node.time + kTimeToAnswer, report)) {
      node.reports[stem] = std::move(report);
    } else if (run_dir.IsLive(stem)) {
      ++node.silent;
    }
  }
  return node;
}

double FigureOf(const Report& report, std::string_view name) {
  const auto found = std::ranges::find(report.figures(), name, &report::v1::Figure::name);
  return found == report.figures().end() ? 0 : found->value();
}

std::uint64_t RetainedBytes(const NodeReports& node) {
  std::set<std::uint64_t> processes;
  std::uint64_t total = 0;
  for (const auto& [id, report] : node.reports) {
    if (processes.insert(report.process()).second)
      total += static_cast<std::uint64_t>(FigureOf(report, "retained_bytes"));
  }
  return total;
}

}  // namespace tensorferry::inspect
