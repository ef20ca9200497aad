#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "pipeline/flow/graph.h"
#include "pipeline/spec/signature.h"
#include "tensorferry/config.h"
#include "tensorferry/stage.h"

// A pipeline file. docs/pipelines.md describes each key.
namespace tensorferry::pipeline {

using Settings = std::vector<std::pair<std::string, std::string>>;

// The client, as a source or a receiver.
inline constexpr std::string_view kClientName = "$client";

struct ReplicaSpec {
  enum class Kind : std::uint8_t { kName, kAddress, kDns };

  std::string text;  // As written.
  std::string name;  // Of its endpoint.
  Kind kind = Kind::kName;
  std::string host;
  std::uint16_t port = 0;
};

struct StageSpec {
  enum class Language : std::uint8_t { kBuiltIn, kPython, kProgram };

  // Equal for stages that have the same handler, options, concurrency and batch size.
  std::uint64_t Digest() const;

  std::string name;
  std::string handler;
  Language language = Language::kBuiltIn;
  std::vector<ReplicaSpec> replicas;
  std::uint32_t concurrency = 1;
  std::uint32_t batch_size = 0;  // 0: the handler takes one message, and not a list.
  Duration batch_wait{0};
  Settings env;
  Duration drain_timeout = std::chrono::seconds(25);
  Duration call_timeout{0};  // Once the file is read, 0 has become the gateway's request_timeout.
  Duration delay{0};         // Of a built-in handler.
  StageOptions options;      // Of a program.
  std::string python_options = "{}";  // As PythonOptions gives them.
  Settings settings;
};

struct PipelineSpec {
  // How a stage takes its messages in this pipeline.
  struct Intake {
    std::vector<std::string> when;
    bool join = false;
    bool always_runs = true;  // No request can skip it.
  };

  // "stage 'a'", or "stages 'a' and 'b'": those whose outputs reach the client.
  std::string DescribeReplying() const;

  std::string name;
  std::vector<std::string> stages;
  Signature inputs;
  Signature outputs;
  bool decoupled = false;       // Only Triton's clients are told.
  std::vector<Intake> intakes;  // One for each stage.
  flow::Graph graph;
};

struct GatewaySpec {
  std::string grpc_listen = "127.0.0.1:8001";
  std::string http_listen;  // Empty: none.
  std::uint32_t max_requests = 2048;
  std::uint64_t max_bytes = 16 * kGiB;
  std::uint64_t max_message = 128 * kMiB;
  Duration request_timeout = std::chrono::minutes(10);
  Duration stall_timeout = std::chrono::minutes(5);
  Duration drain_timeout = std::chrono::seconds(25);
  Duration min_ping_interval = std::chrono::seconds(1);
  // Files.
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;
  std::string token_file;
  bool insecure = false;
  bool tracing = false;
  std::uint64_t trace_one_in = 1;
  Settings settings;
};

struct Spec {
  // Throws ConfigError, with the line. A `source` is read in the file's place.
  static Spec Read(const std::string& path, const std::string& source = {});

  // Null if there is none.
  const PipelineSpec* FindPipeline(std::string_view name) const;
  // Throws ConfigError.
  const StageSpec& Stage(std::string_view name) const;

  // Gives every replica that has an address a name on this node instead.
  void Localize();

  // Applies the file's settings, and then `own`.
  void Apply(const Settings& own, Config& config) const;
  // The same for a replica, which by default listens where it is listed.
  void Apply(const StageSpec& stage, const ReplicaSpec& replica, Config& config) const;

  std::string path;
  std::string source;     // Where its text came from.
  std::string directory;  // The file's, as an absolute path. Paths in the file are relative to it.
  Settings settings;
  GatewaySpec gateway;
  std::vector<StageSpec> stages;
  std::vector<PipelineSpec> pipelines;
};

}  // namespace tensorferry::pipeline
