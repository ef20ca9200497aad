#include "config/settings.h"

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <map>

#include "support/errors.h"
#include "support/generated_docs.h"

namespace tensorferry::config {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using testing::Refusal;

std::string Describe(const Config& config) {
  std::string text;
  for (const Setting& setting : Settings()) {
    text += fmt::format("{}={}\n", setting.key, Show(setting, config));
  }
  return text;
}

TEST(Settings, EachKeySetsItsOwnField) {
  const Config expected = {.shm_dir = "/a",
                           .spill_dir = "/b",
                           .run_dir = "/c",
                           .group = "blue",
                           .arena_max = kGiB,
                           .arena_segment = kMiB,
                           .arena_overcommit = true,
                           .arena_idle = 1s,
                           .spill_max = 2,
                           .spill_after = 3s,
                           .heap_max = 4,
                           .on_full = OnFull::kWait,
                           .pin_max = 5,
                           .cuda_device = 6,
                           .paths = {Path::kInline, Path::kShm},
                           .inbox_max = 7,
                           .ttl = 8s,
                           .send_timeout = 9s,
                           .peer_timeout = 250ms,
                           .checksum = true,
                           .listen = "tcp://[::1]:0",
                           .advertise = "tcp://decode",
                           .curve_key = "k",
                           .curve_allow = "l",
                           .metrics_listen = "[::1]:1",
                           .log_level = LogLevel::kOff,
                           .log_format = LogFormat::kJson,
                           .lane = Lane::kRing,
                           .spin = 2ms,
                           .copy_threads = 3,
                           .channels = {"chunked", "shm"},
                           .tcp_listen = "tcp://[::1]:2",
                           .tcp_streams = 4,
                           .cuda_arena = 2 * kGiB,
                           .rdma_provider = "efa",
                           .rdma_devices = {"a", "b"}};
  EXPECT_EQ(Describe(expected), R"(shm_dir=/a
spill_dir=/b
run_dir=/c
group=blue
arena.max=1GiB
arena.segment=1MiB
arena.overcommit=true
arena.idle=1s
spill.max=2
spill.after=3s
heap.max=4
on_full=wait
pin.max=5
cuda.device=6
cuda.arena=2GiB
paths=inline,shm
channels=chunked,shm
inbox.max=7
ttl=8s
send_timeout=9s
peer_timeout=250ms
checksum=true
lane=ring
spin=2ms
copy.threads=3
listen=tcp://[::1]:0
advertise=tcp://decode
tcp.listen=tcp://[::1]:2
tcp.streams=4
rdma.provider=efa
rdma.devices=a,b
insecure=false
curve.key=k
curve.allow=l
metrics.listen=[::1]:1
log.level=off
log.format=json
)");
  Config config;
  for (const Config& wanted : {expected, Config()}) {
    for (const Setting& setting : Settings()) config.Set(setting.key, Show(setting, wanted));
    EXPECT_EQ(Describe(config), Describe(wanted));
  }
  EXPECT_EQ(config.listen + config.advertise + config.run_dir + config.metrics_listen, "");
}

TEST(Settings, FlagsAndVariablesFollowTheKey) {
  EXPECT_EQ(FlagName(*FindSetting("arena.max")), "--arena-max");
  EXPECT_EQ(FlagName(*FindSetting("shm_dir")), "--shm-dir");
  EXPECT_EQ(VariableName(*FindSetting("arena.max")), "TENSORFERRY_ARENA_MAX");
  EXPECT_EQ(VariableName(*FindSetting("shm_dir")), "TENSORFERRY_SHM_DIR");
}

TEST(Settings, ValuesHaveSeveralSpellings) {
  Config config;
  config.Set("checksum", " YES ");
  config.Set("paths", "['file', 'INLINE', 'file']");
  config.Set("cuda.device", "cuda:3");
  config.Set("log.level", "WARN");
  config.Set("metrics.listen", "off");
  EXPECT_TRUE(config.checksum);
  EXPECT_THAT(config.paths, ElementsAre(Path::kFile, Path::kInline));
  EXPECT_FALSE(config.Allows(Path::kShm));
  EXPECT_EQ(config.cuda_device, 3);
  EXPECT_EQ(config.log_level, LogLevel::kWarning);
  EXPECT_EQ(config.metrics_listen, "");
}

TEST(Settings, AnUnknownKeyNamesTheNearest) {
  const std::map<std::string, std::string> typos = {{"arena_max", "arena.max"},
                                                    {"arena.maximum", "arena.max"},
                                                    {"shmDir", "shm_dir"},
                                                    {"chekcsum", "checksum"},
                                                    {"TTL", "ttl"},
                                                    {"path", "paths"},
                                                    {"overcommit", "arena.overcommit"},
                                                    {"metrics.port", "metrics.listen"}};
  for (const auto& typo : typos) {
    EXPECT_EQ(Refusal([&] { Config().Set(typo.first, "1"); }),
              fmt::format("unknown setting '{}'. The nearest is {}", typo.first, typo.second));
  }
}

TEST(Settings, ABadValueSaysWhatWasExpectedAndChangesNothing) {
  struct Case {
    std::string key, value, expected;
  };
  for (const Case& bad :
       std::vector<Case>{{"arena.max", "lots", "a size such as"},
                         {"arena.segment", "256", "a size of at least 64KiB"},
                         {"ttl", "0", "a duration of at least 1ms"},
                         {"checksum", "maybe", "true or false"},
                         {"on_full", "drop", "spill or wait"},
                         {"paths", "shm,tcp", "shm, file, inline, rdma or gpu, not 'tcp'"},
                         {"paths", "[]", "at least one"},
                         {"cuda.device", "-1", "a device's index"},
                         {"cuda.device", "99999999999", "a device's index"},
                         {"group", "a/b", "a name"},
                         {"shm_dir", "", "a directory"},
                         {"listen", "a\nb", "one line"}}) {
    Config config;
    EXPECT_THAT(Refusal([&] { config.Set(bad.key, bad.value); }),
                HasSubstr(bad.key + ": expected " + bad.expected));
    EXPECT_EQ(Describe(config), Describe({}));
  }
}

TEST(Settings, ValidateChecksFieldsThatWereAssigned) {
  const auto refusal = [](const Config& config) { return Refusal([&] { config.Validate(); }); };
  EXPECT_NO_THROW(Config().Validate());
  EXPECT_THAT(refusal({.send_timeout = -1s}), HasSubstr("send_timeout"));
  EXPECT_THAT(refusal({.paths = {}}), HasSubstr("paths"));
  EXPECT_THAT(refusal({.inbox_max = 0}), HasSubstr("inbox.max"));
  EXPECT_THAT(refusal({.spill_after = 1min}), AllOf(HasSubstr("60s"), HasSubstr("30s")));
  EXPECT_THAT(refusal({.advertise = "tcp://decode"}), HasSubstr("without listen"));
  EXPECT_THAT(refusal({.curve_allow = "peers"}), HasSubstr("without curve.key"));
}

TEST(Settings, ReferencePageIsCurrent) {
  std::string table = "| Key | Value | Default | Meaning |\n|---|---|---|---|\n";
  for (const Setting& setting : Settings()) {
    table += fmt::format("| `{}` | {} | `{}` | {} |\n", setting.key, setting.value_name,
                         Show(setting, {}), setting.help);
  }
  testing::ExpectGeneratedTable("settings.md", table);
}

}  // namespace
}  // namespace tensorferry::config
