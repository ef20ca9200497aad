#include "pipeline/spec/spec.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <xxhash.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "base/text.h"
#include "config/setting_kinds.h"
#include "config/units.h"
#include "config/words.h"
#include "config/yaml_scan.h"
#include "pipeline/spec/fields.h"
#include "pipeline/spec/options.h"
#include "pipeline/spec/topology.h"
#include "protocol/limits.h"
#include "transport/address.h"

namespace tensorferry::pipeline {
namespace {

constexpr std::int64_t kFormatVersion = 1;
constexpr std::size_t kLongestName = 128;
constexpr std::int64_t kMostReplicas = 1024;
constexpr Duration kDefaultDelay = std::chrono::milliseconds(100);
constexpr Duration kDefaultBatchWait = std::chrono::milliseconds(5);
constexpr std::string_view kDnsScheme = "dns://";

bool IsMadeOf(std::string_view text, std::string_view marks) {
  return !text.empty() && std::ranges::all_of(text, [&](char c) {
    const bool letter =
        (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || static_cast<unsigned char>(c) > 127;
    return letter || (c >= '0' && c <= '9') || marks.find(c) != std::string_view::npos;
  });
}

std::string CheckedName(const Field& field, const std::string& name) {
  if (name.size() > kLongestName || !IsMadeOf(name, "._-") || base::Printable(name) != name ||
      name[0] == '-') {
    field.Fail(fmt::format("expected a name of up to {} letters, digits and . _ -, not {}",
                           kLongestName, base::Quote(name)));
  }
  return name;
}

Duration PositiveDuration(const Field& field) {
  const Duration duration = field.Parse(config::ParseDuration);
  if (duration <= Duration::zero()) field.Fail("expected more than 0s");
  return duration;
}

std::uint64_t SizeWithin(const Field& field, std::uint64_t least, std::uint64_t most) {
  const std::uint64_t size = field.Parse(config::ParseSize);
  if (size < least || size > most) {
    field.Fail(fmt::format("expected {} to {}, not {}", base::FormatBytes(least),
                           base::FormatBytes(most), base::FormatBytes(size)));
  }
  return size;
}

ReplicaSpec ParseReplica(const std::string& text) {
  const bool is_dns = text.starts_with(kDnsScheme);
  const auto address = transport::Address::Parse(
      is_dns ? "tcp://" + text.substr(kDnsScheme.size()) : text, "default");
  if (address.is_local()) {
    if (address.name != text)
      throw ConfigError("expected a name, tcp://HOST:PORT or dns://HOST:PORT");
    return {text};
  }
  return {text, "", is_dns ? ReplicaSpec::Kind::kDns : ReplicaSpec::Kind::kAddress, address.host,
          address.port.value()};
}

Signature ReadSignature(const Field& field) {
  Signature signature;
  for (const Field& entry : field.Entries()) {
    TensorSpec& tensor = signature.tensors.emplace_back(TensorSpec{entry.key(), {.bits = 0}});
    const auto read_dtype = [&](const Field& f) { tensor.dtype = f.Parse(ParseDType); };
    const auto read_shape = [&](const Field& f) {
      if (f.value().IsNull()) f.Fail("expected a list of extents, such as [-1, 768]");
      tensor.shape.emplace();
      for (const Field& extent : f.Items())
        tensor.shape->push_back(extent.Number(-1, protocol::kMaxPayloadBytes));
    };
    if (entry.value().IsScalar()) {
      read_dtype(entry);
      continue;
    }
    entry.Read({{"dtype", read_dtype}, {"shape", read_shape}, {"optional", [&](const Field& f) {
                                                                 tensor.optional = f.Parse(
                                                                     config::kinds::Bool::Read);
                                                               }}});
    if (tensor.dtype.bits == 0) entry.Fail("it needs a dtype");
  }
  return signature;
}

void ReadBatch(const Field& field, StageSpec& stage) {
  stage.batch_wait = kDefaultBatchWait;
  if (field.value().IsMap()) {
    field.Read(
        {{"max", [&](const Field& f) { stage.batch_size = f.Number(1, 4096); }},
         {"wait", [&](const Field& f) { stage.batch_wait = f.Parse(config::ParseDuration); }}});
  }
  if (stage.batch_size == 0) field.Fail("expected {max: COUNT}, or {max: COUNT, wait: DURATION}");
}

// A value is the text that was written, whatever type YAML would give it.
Settings ReadEnvironment(const Field& field) {
  Settings variables;
  for (const Field& entry : field.Entries()) {
    const std::string& name = entry.key();
    if (!IsMadeOf(name, "_.-"))
      entry.Fail("expected a variable's name, and then a colon and a space");
    if (name.starts_with("TENSORFERRY_")) entry.Fail("set it under the stage's `settings`");
    // Without quotes, {replica} is a mapping.
    if (!entry.value().IsScalar())
      entry.Fail(R"(expected text. Write "{replica}" and "" in quotes)");
    const std::string& value = variables.emplace_back(name, entry.ExactText()).second;
    if (value.find('\0') != std::string::npos) entry.Fail("a variable cannot hold a NUL");
  }
  return variables;
}

class SpecReader {
 public:
  SpecReader(const std::string& path, const std::string& source) : file_(source, "pipeline file") {
    spec_.path = path;
    spec_.source = source;
    spec_.directory = std::filesystem::absolute(path).parent_path();
  }

  Spec Read() {
    const Field root(file_, YAML::Node(), YAML::Mark::null_mark(), file_.root());
    // Check the version first, or a later version's keys would be reported as unknown.
    for (const Field& entry : root.Entries()) {
      if (entry.key() == "version" && entry.Number(1, 1'000'000) > kFormatVersion) {
        entry.Fail(fmt::format("this release reads pipeline files of version {}", kFormatVersion));
      }
    }
    root.Read({{"version", [](const Field&) {}},
               {"settings", [&](const Field& f) { spec_.settings = f.Settings(); }},
               {"gateway", [&](const Field& f) { ReadGateway(f); }},
               {"pipelines", [&](const Field& f) {
                  for (const Field& pipeline : f.Entries()) ReadPipeline(pipeline);
                }}});
    if (spec_.pipelines.empty()) root.Fail("it defines no pipeline under 'pipelines:'");
    for (const Field& reference : references_) {
      if (!stage_lines_.contains(reference.Text())) {
        reference.Fail(
            fmt::format("no pipeline defines {}. A new stage is '- name: ...' with a handler",
                        base::Quote(reference.Text())));
      }
    }
    for (StageSpec& stage : spec_.stages) {
      if (stage.call_timeout == Duration::zero())
        stage.call_timeout = spec_.gateway.request_timeout;
    }
    return std::move(spec_);
  }

 private:
  std::string PathOf(const Field& field) const {
    return std::filesystem::path(spec_.directory) / field.Text();
  }

  void ReadGateway(const Field& field) {
    GatewaySpec& out = spec_.gateway;
    field.Read(
        {{"grpc_listen", [&](const Field& f) { out.grpc_listen = f.Text(); }},
         {"http_listen", [&](const Field& f) { out.http_listen = f.Text(); }},
         {"max_requests", [&](const Field& f) { out.max_requests = f.Number(1, 16'384); }},
         {"max_bytes",
          [&](const Field& f) { out.max_bytes = SizeWithin(f, 16 * kMiB, 1024 * kGiB); }},
         {"max_message",
          [&](const Field& f) { out.max_message = SizeWithin(f, 2 * kMiB, 2000 * kMiB); }},
         {"request_timeout", [&](const Field& f) { out.request_timeout = PositiveDuration(f); }},
         {"drain_timeout",
          [&](const Field& f) { out.drain_timeout = f.Parse(config::ParseDuration); }},
         {"stall_timeout", [&](const Field& f) { out.stall_timeout = PositiveDuration(f); }},
         {"min_ping_interval",
          [&](const Field& f) { out.min_ping_interval = f.Parse(config::ParseDuration); }},
         {"tls_cert", [&](const Field& f) { out.tls_cert = PathOf(f); }},
         {"tls_key", [&](const Field& f) { out.tls_key = PathOf(f); }},
         {"tls_client_ca", [&](const Field& f) { out.tls_client_ca = PathOf(f); }},
         {"token_file", [&](const Field& f) { out.token_file = PathOf(f); }},
         {"insecure", [&](const Field& f) { out.insecure = f.Parse(config::kinds::Bool::Read); }},
         {"tracing", [&](const Field& f) { out.tracing = f.Parse(config::kinds::Bool::Read); }},
         {"trace_one_in", [&](const Field& f) { out.trace_one_in = f.Number(0, 1'000'000'000); }},
         {"settings", [&](const Field& f) { out.settings = f.Settings(); }}});
  }

  void ReadPipeline(const Field& field) {
    PipelineSpec pipeline{CheckedName(field, field.key())};
    TopologyReader topology(pipeline);
    const auto read_stages = [&](const Field& f) {
      for (const Field& item : f.Items()) {
        TopologyReader::Keys keys;
        if (item.value().IsScalar()) references_.push_back(item);
        const std::string name = item.value().IsScalar() ? item.Text() : ReadStage(item, keys);
        topology.AddStage(item, name, std::move(keys));
      }
    };
    field.Read({{"stages", read_stages},
                {"reply", [&](const Field& f) { topology.SetReply(f); }},
                {"decoupled",
                 [&](const Field& f) { pipeline.decoupled = f.Parse(config::kinds::Bool::Read); }},
                {"inputs", [&](const Field& f) { pipeline.inputs = ReadSignature(f); }},
                {"outputs", [&](const Field& f) { pipeline.outputs = ReadSignature(f); }}});
    if (pipeline.stages.empty()) field.Fail("it needs a list of stages");
    topology.Finish();
    for (const auto [from, to] : pipeline.graph.edges) {
      if (from != flow::Graph::kClient && to != flow::Graph::kClient)
        AddEdge(topology.item(to), pipeline.stages[from], pipeline.stages[to]);
    }
    spec_.pipelines.push_back(std::move(pipeline));
  }

  // Refuses a cycle of stages, in which each could be waiting for the next to take its output.
  void AddEdge(const Field& field, const std::string& from, const std::string& to) {
    if (edges_[from].contains(to)) return;
    std::set<std::string> reached = {to};
    for (std::vector<std::string> open = {to}; !open.empty();) {
      const std::set<std::string>& onward = edges_[open.back()];
      open.pop_back();
      file_.Charge(field.at(), onward.size() * config::kYamlValueBytes);
      std::ranges::copy_if(onward, std::back_inserter(open),
                           [&](const std::string& next) { return reached.insert(next).second; });
    }
    if (reached.contains(from)) {
      field.Fail(
          fmt::format("{} comes before {} in other pipelines, so they could deadlock. Define a "
                      "second stage with its handler",
                      base::Quote(to), base::Quote(from)));
    }
    edges_[from].insert(to);
  }

  std::string ReadStage(const Field& field, TopologyReader::Keys& keys) {
    StageSpec stage;
    std::vector<Field> names;
    std::vector<Field> replicas;
    std::vector<Field> options;
    field.Read(
        {{"name",
          [&](const Field& f) { stage.name = CheckedName(names.emplace_back(f), f.Text()); }},
         {"from", [&](const Field& f) { keys.from.push_back(f); }},
         {"when", [&](const Field& f) { keys.when.push_back(f); }},
         {"join", [&](const Field& f) { keys.join = f.Parse(config::kinds::Bool::Read); }},
         {"batch", [&](const Field& f) { ReadBatch(f, stage); }},
         {"env", [&](const Field& f) { stage.env = ReadEnvironment(f); }},
         {"handler", [&](const Field& f) { ReadHandler(f, stage); }},
         {"replicas", [&](const Field& f) { replicas.push_back(f); }},
         {"concurrency", [&](const Field& f) { stage.concurrency = f.Number(1, 4096); }},
         {"drain_timeout",
          [&](const Field& f) { stage.drain_timeout = f.Parse(config::ParseDuration); }},
         {"call_timeout", [&](const Field& f) { stage.call_timeout = PositiveDuration(f); }},
         {"options", [&](const Field& f) { options.push_back(f); }},
         {"settings", [&](const Field& f) { stage.settings = f.Settings(); }}});
    // A stage that is defined elsewhere, and only placed here.
    const auto is_placing = [](const Field& f) {
      return f.key() == "from" || f.key() == "when" || f.key() == "join";
    };
    const std::vector<Field> entries = field.Entries();
    if (const auto placing = std::ranges::count_if(entries, is_placing);
        !names.empty() && placing > 0 && placing + 1 == std::ssize(entries)) {
      return references_.emplace_back(names.front()).Text();
    }
    if (stage.name.empty() || stage.handler.empty()) field.Fail("each needs a name and a handler");
    if (const auto [first, fresh] = stage_lines_.emplace(stage.name, field.line()); !fresh) {
      field.Fail(fmt::format("{0} is defined on line {1}. To share it, write '- {2}' here",
                             base::Quote(stage.name), first->second, stage.name));
    }
    if (stage.handler == "delay") stage.delay = kDefaultDelay;
    if (!options.empty()) ReadOptions(options.front(), stage);
    if (replicas.empty()) {
      AddReplica(field, {stage.name}, stage);
    } else {
      ReadReplicas(replicas.front(), stage);
    }
    return spec_.stages.emplace_back(std::move(stage)).name;
  }

  void ReadHandler(const Field& field, StageSpec& stage) const {
    const std::string& text = stage.handler = field.Text();
    const std::size_t colon = text.find(':');
    if (text == "echo" || text == "delay") return;
    if (colon == std::string::npos && text.find('/') != std::string::npos) {
      stage.language = StageSpec::Language::kProgram;
      stage.handler = PathOf(field);
    } else if (colon != std::string::npos && IsMadeOf(text.substr(0, colon), "._") &&
               IsMadeOf(text.substr(colon + 1), "._")) {
      stage.language = StageSpec::Language::kPython;
    } else {
      field.Fail(
          "expected echo, delay, a Python module:function, or a program's path such as ./stage, "
          "not " +
          base::Quote(text));
    }
  }

  static void ReadOptions(const Field& field, StageSpec& stage) {
    if (stage.handler == "echo" && !field.Entries().empty()) field.Fail("echo takes none");
    if (stage.handler == "delay")
      field.Read({{"time", [&](const Field& f) { stage.delay = f.Parse(config::ParseDuration); }}});
    if (stage.language == StageSpec::Language::kProgram) stage.options = ProgramOptions(field);
    if (stage.language == StageSpec::Language::kPython) stage.python_options = PythonOptions(field);
  }

  void ReadReplicas(const Field& field, StageSpec& stage) {
    const bool is_count = field.value().IsScalar() &&
                          field.Text().find_first_not_of("0123456789.,+-") == std::string::npos;
    if (is_count) {
      for (std::int64_t i = 0, count = field.Number(1, kMostReplicas); i < count; ++i) {
        AddReplica(field, {fmt::format("{}-{}", stage.name, i)}, stage);
      }
      return;
    }
    for (const Field& item : field.Items()) {
      const ReplicaSpec replica = item.Parse(ParseReplica);
      if (replica.kind == ReplicaSpec::Kind::kName) CheckedName(item, replica.text);
      AddReplica(item, replica, stage);
    }
    if (stage.replicas.empty()) field.Fail("expected a number, or a list of names and addresses");
  }

  void AddReplica(const Field& field, const ReplicaSpec& replica, StageSpec& stage) {
    if (replica.text == "gateway")
      field.Fail("a replica cannot have the gateway's name, 'gateway'");
    if (const auto [first, fresh] = replica_lines_.emplace(replica.text, field.line()); !fresh) {
      field.Fail(fmt::format("{} is already a replica, on line {}", base::Quote(replica.text),
                             first->second));
    }
    file_.Charge(field.at(), sizeof(ReplicaSpec) + replica.text.size());
    const bool is_named = replica.kind == ReplicaSpec::Kind::kName;
    const std::string name =
        is_named ? replica.text : fmt::format("{}.{}", stage.name, stage.replicas.size());
    stage.replicas.emplace_back(replica).name = name;
  }

  config::YamlFile file_;
  Spec spec_;
  std::vector<Field> references_;
  std::map<std::string, std::set<std::string>> edges_;
  std::map<std::string, int> stage_lines_;
  std::map<std::string, int> replica_lines_;
};

}  // namespace

std::uint64_t StageSpec::Digest() const {
  // A program's directory may differ from node to node.
  const std::string text =
      fmt::format("{} {} {} {} {} {}", std::filesystem::path(handler).filename().string(),
                  concurrency, batch_size, delay.count(), python_options, options);
  return XXH3_64bits(text.data(), text.size());
}

std::string PipelineSpec::DescribeReplying() const {
  std::vector<std::string> names;
  for (const auto [from, to] : graph.edges) {
    if (to == flow::Graph::kClient) names.push_back(base::Quote(stages.at(from)));
  }
  return fmt::format("{} {}", names.size() == 1 ? "stage" : "stages", fmt::join(names, " and "));
}

Spec Spec::Read(const std::string& path, const std::string& source) {
  return SpecReader(path, source.empty() ? path : source).Read();
}

const PipelineSpec* Spec::FindPipeline(std::string_view name) const {
  const auto found = std::ranges::find(pipelines, name, &PipelineSpec::name);
  return found == pipelines.end() ? nullptr : &*found;
}

const StageSpec& Spec::Stage(std::string_view name) const {
  std::vector<std::string_view> names;
  for (const StageSpec& stage : stages) {
    if (stage.name == name) return stage;
    names.emplace_back(stage.name);
  }
  throw ConfigError(fmt::format("{} has no stage {}. It has {}", base::Quote(path),
                                base::Quote(name), fmt::join(names, ", ")));
}

void Spec::Localize() {
  for (StageSpec& stage : stages) {
    for (ReplicaSpec& replica : stage.replicas) replica = {replica.name, replica.name};
  }
}

void Spec::Apply(const StageSpec& stage, const ReplicaSpec& replica, Config& config) const {
  Settings own = stage.settings;
  if (replica.kind != ReplicaSpec::Kind::kName) {
    const bool is_dns = replica.kind == ReplicaSpec::Kind::kDns;
    own.emplace(own.begin(), "listen",
                transport::Address{.host = is_dns ? "0.0.0.0" : replica.host, .port = replica.port}
                    .ToString());
  }
  Apply(own, config);
}

void Spec::Apply(const Settings& own, Config& config) const {
  for (const Settings* layer : {&settings, &own}) {
    for (const auto& [key, value] : *layer) config.Set(key, value);
  }
}

}  // namespace tensorferry::pipeline
