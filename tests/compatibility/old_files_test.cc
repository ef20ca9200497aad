// Settings and pipeline files that were written for release 0.1.0 still mean what they meant.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <string>

#include "pipeline/spec/spec.h"
#include "tensorferry/config.h"
#include "tensorferry/strings.h"

namespace tensorferry {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::IsEmpty;
using ::testing::Optional;
using Kind = pipeline::ReplicaSpec::Kind;
using Language = pipeline::StageSpec::Language;
using std::chrono::hours;
using std::chrono::microseconds;
using std::chrono::milliseconds;
using std::chrono::nanoseconds;
using std::chrono::seconds;

std::string OldFile(const std::string& name) { return TENSORFERRY_OLD_FILES "/" + name; }

Config ConfigOf(const pipeline::Spec& spec, const std::string& stage, std::size_t replica) {
  Config config;
  spec.Apply(spec.Stage(stage), spec.Stage(stage).replicas.at(replica), config);
  return config;
}

TEST(OldSettings, EveryKey) {
  Config config;
  config.ApplyFile(OldFile("settings.yaml"));
  config.Validate();
  EXPECT_EQ(config.shm_dir, "/mnt/shm");
  EXPECT_EQ(config.spill_dir, "/mnt/spill");
  EXPECT_EQ(config.run_dir, "/run/ferry");
  EXPECT_EQ(config.group, "staging");
  EXPECT_EQ(config.arena_max, 2 * kGiB);
  EXPECT_EQ(config.arena_segment, 64 * kMiB);
  EXPECT_TRUE(config.arena_overcommit);
  EXPECT_EQ(config.arena_idle, seconds(90));
  EXPECT_EQ(config.spill_max, 10'000'000'000U);
  EXPECT_EQ(config.spill_after, milliseconds(250));
  EXPECT_EQ(config.heap_max, 128 * kMiB);
  EXPECT_EQ(config.on_full, OnFull::kWait);
  EXPECT_EQ(config.pin_max, 0U);
  EXPECT_EQ(config.cuda_device, 1);
  EXPECT_THAT(config.paths, ElementsAre(Path::kShm, Path::kInline));
  EXPECT_EQ(config.inbox_max, kMiB);
  EXPECT_EQ(config.ttl, seconds(330));
  EXPECT_EQ(config.send_timeout, seconds(45));
  EXPECT_EQ(config.peer_timeout, milliseconds(500));
  EXPECT_TRUE(config.checksum);
  EXPECT_EQ(config.lane, Lane::kRing);
  EXPECT_EQ(config.spin, microseconds(200));
  EXPECT_EQ(config.copy_threads, 4);
  EXPECT_EQ(config.listen, "tcp://0.0.0.0:7000");
  EXPECT_EQ(config.advertise, "tcp://decode.invalid:7001");
  EXPECT_TRUE(config.insecure);
  EXPECT_EQ(config.curve_key, "decode.key");
  EXPECT_EQ(config.curve_allow, "allowed");
  EXPECT_EQ(config.metrics_listen, "127.0.0.1:9500");
  EXPECT_EQ(config.log_level, LogLevel::kWarning);
  EXPECT_EQ(config.log_format, LogFormat::kJson);
}

TEST(OldSettings, OtherSpellingsOverrideThose) {
  Config config;
  config.ApplyFile(OldFile("settings.yaml"));
  config.ApplyFile(OldFile("spellings.yaml"));
  EXPECT_EQ(config.run_dir, "");
  EXPECT_EQ(config.group, "décodage 1");
  EXPECT_EQ(config.arena_max, std::nullopt);
  EXPECT_EQ(config.arena_segment, kMiB);
  EXPECT_FALSE(config.arena_overcommit);
  EXPECT_EQ(config.arena_idle, hours(24));
  EXPECT_EQ(config.spill_max, 1'500'000'000U);
  EXPECT_EQ(config.heap_max, 256'000'000U);
  EXPECT_EQ(config.pin_max, kGiB);
  EXPECT_EQ(config.inbox_max, 3 * kMiB);
  EXPECT_EQ(config.cuda_device, std::nullopt);
  EXPECT_THAT(config.paths, ElementsAre(Path::kFile, Path::kInline));
  EXPECT_EQ(config.ttl, hours(2));
  EXPECT_EQ(config.spin, nanoseconds(500));
  EXPECT_FALSE(config.checksum);
  EXPECT_FALSE(config.insecure);
  EXPECT_EQ(config.listen, "");
  EXPECT_EQ(config.advertise, "");
  EXPECT_EQ(config.log_level, LogLevel::kOff);
}

TEST(OldPipelines, TheGateway) {
  const auto spec = pipeline::Spec::Read(OldFile("pipelines.yaml"));
  const pipeline::GatewaySpec& gateway = spec.gateway;
  EXPECT_EQ(gateway.grpc_listen, "0.0.0.0:8443");
  EXPECT_EQ(gateway.max_requests, 64U);
  EXPECT_EQ(gateway.max_bytes, 2 * kGiB);
  EXPECT_EQ(gateway.max_message, 16 * kMiB);
  EXPECT_EQ(gateway.request_timeout, seconds(90));
  EXPECT_EQ(gateway.drain_timeout, seconds(5));
  EXPECT_EQ(gateway.tls_cert, OldFile("tls/server.pem"));
  EXPECT_EQ(gateway.tls_key, OldFile("tls/server.key"));
  EXPECT_EQ(gateway.tls_client_ca, "/etc/ferry/clients.pem");
  EXPECT_EQ(gateway.token_file, OldFile("token"));
  EXPECT_TRUE(gateway.insecure);
  Config config;
  spec.Apply(gateway.settings, config);
  EXPECT_EQ(config.group, "serving");
  EXPECT_EQ(config.arena_max, 512 * kMiB);
}

TEST(OldPipelines, TheirStagesAndSignatures) {
  const auto spec = pipeline::Spec::Read(OldFile("pipelines.yaml"));
  ASSERT_EQ(spec.pipelines.size(), 2U);
  const pipeline::PipelineSpec& speech = spec.pipelines[0];
  EXPECT_EQ(speech.name, "speech");
  EXPECT_THAT(speech.stages, ElementsAre("encode", "decode", "vocode"));
  EXPECT_THAT(
      speech.inputs.tensors,
      ElementsAre(FieldsAre("prompt", kStrings, std::nullopt, false),
                  FieldsAre("image", kFloat16, Optional(ElementsAre(-1, 3, 224, 224)), true)));
  EXPECT_THAT(speech.outputs.tensors,
              ElementsAre(FieldsAre("audio", kFloat32, Optional(IsEmpty()), false),
                          FieldsAre("text", kStrings, std::nullopt, false)));
  EXPECT_EQ(spec.pipelines[1].name, "text-only");
  EXPECT_THAT(spec.pipelines[1].stages, ElementsAre("decode", "pause", "copy"));
}

TEST(OldPipelines, Handlers) {
  const auto spec = pipeline::Spec::Read(OldFile("pipelines.yaml"));
  for (const char* name : {"encode", "decode"}) {
    const pipeline::StageSpec& stage = spec.Stage(name);
    EXPECT_EQ(stage.handler, "models.stages:Encode");
    EXPECT_EQ(stage.language, Language::kPython);
    EXPECT_EQ(stage.concurrency, 8U);
    EXPECT_EQ(stage.drain_timeout, seconds(60));
    EXPECT_EQ(ConfigOf(spec, name, 0).arena_max, 4 * kGiB);
    EXPECT_THAT(ConfigOf(spec, name, 0).paths, ElementsAre(Path::kShm, Path::kFile));
  }
  const pipeline::StageSpec& vocode = spec.Stage("vocode");
  EXPECT_EQ(vocode.handler, OldFile("./vocoder"));
  EXPECT_EQ(vocode.language, Language::kProgram);
  EXPECT_EQ(vocode.options, (StageOptions{{"rate", "24000"},
                                          {"voice", "alto"},
                                          {"normalize", "no"},
                                          {"bands", "[1,2]"},
                                          {"scale", "1.50"}}));
  EXPECT_EQ(spec.Stage("pause").delay, milliseconds(20));
  EXPECT_EQ(spec.Stage("copy").language, Language::kBuiltIn);
  EXPECT_EQ(ConfigOf(spec, "copy", 0).arena_max, kGiB);
}

TEST(OldPipelines, Replicas) {
  const auto spec = pipeline::Spec::Read(OldFile("pipelines.yaml"));
  const auto named = [](const char* name) { return FieldsAre(name, name, Kind::kName, "", 0); };
  EXPECT_THAT(spec.Stage("encode").replicas, ElementsAre(named("encode-0"), named("encode-1")));
  EXPECT_THAT(spec.Stage("copy").replicas, ElementsAre(named("copy")));
  EXPECT_THAT(
      spec.Stage("decode").replicas,
      ElementsAre(named("decode-a"),
                  FieldsAre("tcp://10.0.0.5:7000", "decode.1", Kind::kAddress, "10.0.0.5", 7000),
                  FieldsAre("dns://decode.prod.svc:7001", "decode.2", Kind::kDns, "decode.prod.svc",
                            7001)));
  EXPECT_EQ(ConfigOf(spec, "decode", 1).listen, "tcp://10.0.0.5:7000");
  EXPECT_EQ(ConfigOf(spec, "decode", 2).listen, "tcp://0.0.0.0:7001");
}

// As when only the image of an installed release is upgraded.
TEST(OldPipelines, TheOneThatTheChartMade) {
  const auto spec = pipeline::Spec::Read(OldFile("chart-pipelines.yaml"));
  EXPECT_EQ(spec.gateway.tls_client_ca, "/run/secrets/tls/ca.crt");
  ASSERT_EQ(spec.pipelines.size(), 2U);
  EXPECT_THAT(spec.pipelines[1].stages, ElementsAre("decode"));
  EXPECT_THAT(spec.pipelines[1].inputs.tensors, IsEmpty());
  EXPECT_EQ(spec.Stage("decode").delay, milliseconds(1));
  const Config config = ConfigOf(spec, "encode", 0);
  config.Validate();
  EXPECT_EQ(config.group, "ferry");
  EXPECT_EQ(config.listen, "tcp://0.0.0.0:7000");
  EXPECT_EQ(config.curve_key, "/run/secrets/keys/cluster.key");
  EXPECT_EQ(config.pin_max, 3 * kGiB);
  EXPECT_EQ(config.copy_threads, 3);
  EXPECT_THAT(config.paths, ElementsAre(Path::kShm, Path::kInline));
}

}  // namespace
}  // namespace tensorferry
