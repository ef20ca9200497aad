#include "inspect/processes.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <utility>

#include "inspect/node_reports.h"
#include "tensorferry/error.h"
#include "transport/sockets.h"

namespace tensorferry::inspect {
namespace {

// The live endpoints of this node, each of which can be matched to one process.
class LiveEndpoints {
 public:
  // Whether an endpoint that is not matched yet is in the group of `config`, and is `wanted`.
  bool Match(const Config& config, const std::function<bool(const Report&)>& wanted) {
    auto& reports = ReportsFor(config);
    const auto found = std::ranges::find_if(reports, [&](const auto& entry) {
      return entry.second.group() == config.group && wanted(entry.second);
    });
    if (found == reports.end()) return false;
    reports.erase(found);
    return true;
  }

 private:
  std::map<std::string, Report>& ReportsFor(const Config& config) {
    const auto [entry, fresh] = by_directory_.try_emplace({config.shm_dir, config.run_dir});
    try {
      if (fresh) entry->second = NodeReports::Take(config).reports;
    } catch (const ConfigError&) {
      // Nothing runs there, and the checks will say why.
    }
    return entry->second;
  }

  std::map<std::pair<std::string, std::string>, std::map<std::string, Report>> by_directory_;
};

// A replica that has an address can be given any name.
bool IsReplica(const Report& report, const pipeline::ReplicaSpec& replica) {
  if (report.name() == replica.name) return true;
  const std::string address = report.address().substr(0, report.address().find('?'));
  return replica.kind != pipeline::ReplicaSpec::Kind::kName && address.starts_with("tcp://") &&
         address.ends_with(fmt::format(":{}", replica.port));
}

bool IsPortTaken(const std::string& host_and_port) {
  Config config;
  config.listen = "tcp://" + host_and_port;
  config.insecure = true;
  try {
    transport::ListenTcp(config);
    return false;
  } catch (const ConfigError& error) {
    return std::string_view(error.what()).find("EADDRINUSE") != std::string_view::npos;
  }
}

}  // namespace

std::vector<PipelineProcess> ProcessesOf(const pipeline::Spec& spec,
                                         const std::function<Config(const Config&)>& resolve) {
  using State = PipelineProcess::State;
  LiveEndpoints live;
  Config config;
  spec.Apply(spec.gateway.settings, config);
  std::vector<PipelineProcess> processes = {{"the gateway", resolve(config)}};
  for (const pipeline::StageSpec& stage : spec.stages) {
    for (const pipeline::ReplicaSpec& replica : stage.replicas) {
      config = {};
      spec.Apply(stage, replica, config);
      const bool is_here = replica.kind == pipeline::ReplicaSpec::Kind::kName;
      PipelineProcess process{"replica " + replica.name, resolve(config), is_here};
      if (live.Match(process.config, [&](const Report& one) { return IsReplica(one, replica); })) {
        process.state = State::kRunning;
      }
      // The address is another node's.
      std::string& listen = process.config.listen;
      if (!is_here && !listen.empty() && !listen.starts_with("tcp://127.")) {
        listen = "tcp://0.0.0.0:0";
      }
      processes.push_back(std::move(process));
    }
  }

  PipelineProcess& gateway = processes.front();
  gateway.shares_node = std::ranges::any_of(processes, &PipelineProcess::shares_node);
  const auto is_gateway = [&](const Report& one) {
    return one.name() == "gateway" || IsPortTaken(spec.gateway.grpc_listen);
  };
  if (live.Match(gateway.config, is_gateway)) gateway.state = State::kRunning;

  if (std::ranges::count(processes, State::kRunning, &PipelineProcess::state) == 0)
    return processes;
  for (PipelineProcess& process : processes) {
    if (process.state == State::kToStart && !process.shares_node) process.state = State::kElsewhere;
  }
  return processes;
}

}  // namespace tensorferry::inspect
