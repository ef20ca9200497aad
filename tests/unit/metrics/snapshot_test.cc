#include "metrics/snapshot.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <set>

#include "metrics/catalog.h"
#include "metrics/families.h"
#include "support/generated_docs.h"

namespace tensorferry::metrics {
namespace {

using namespace std::chrono_literals;
using ::testing::HasSubstr;

Snapshot Sample() {
  Snapshot snapshot{.endpoint = "decode", .group = "blue"};
  snapshot.arena_used_bytes = 64 * kGiB + 1;
  snapshot.arena_fragmentation_ratio = 0.75;
  snapshot.sent_bytes_total = {{"shm", 5}, {"inline", 2}};
  snapshot.transfer_seconds["shm"].Observe(250ms);
  snapshot.transfer_seconds["shm"].Observe(20s);
  snapshot.transfer_seconds["file"].Observe(500ms);
  return snapshot;
}

TEST(Render, ShowsEachKindOfMetric) {
  const std::string text = Render(Sample());
  for (const char* line : {
           "# TYPE tensorferry_arena_used_bytes gauge",
           R"(tensorferry_arena_used_bytes{endpoint="decode",group="blue"} 68719476737)",
           R"(tensorferry_arena_fragmentation_ratio{endpoint="decode",group="blue"} 0.75)",
           "# TYPE tensorferry_sent_bytes_total counter",
           R"(tensorferry_sent_bytes_total{endpoint="decode",group="blue",path="shm"} 5)",
           "# TYPE tensorferry_transfer_seconds histogram",
           R"(path="shm",le="0.1"} 0)",
           R"(path="shm",le="0.25"} 1)",
           R"(path="shm",le="10"} 1)",
           R"(path="shm",le="+Inf"} 2)",
           R"(tensorferry_transfer_seconds_sum{endpoint="decode",group="blue",path="shm"} 20.25)",
       }) {
    EXPECT_THAT(text, HasSubstr(line + std::string("\n")));
  }
}

TEST(Render, EscapesLabelValues) {
  const std::string text = Render({.endpoint = "a\"b", .peer_up = {{"x\n\xff", 1}}});
  EXPECT_THAT(text, HasSubstr(R"({endpoint="a\"b",group="",peer="x\\x0a\\xff"} 1)"));
}

TEST(Render, NeverRepeatsASeries) {
  const std::vector<Snapshot> twins = {{.endpoint = "a", .tickets = 1},
                                       {.endpoint = "a", .tickets = 2}};
  EXPECT_EQ(RenderAll(twins), Render(twins[0]));
}

TEST(Flatten, SumsOverLabels) {
  const auto flat = Flatten(Sample());
  EXPECT_EQ(flat.at("arena_fragmentation_ratio"), 0.75);
  EXPECT_EQ(flat.at("sent_bytes_total"), 7);
  EXPECT_EQ(flat.at("errors_total"), 0);
  EXPECT_EQ(flat.at("transfer_seconds"), 20.75);
  EXPECT_EQ(flat.at("transfer_seconds_sum"), 20.75);
  EXPECT_EQ(flat.at("transfer_seconds_count"), 3);
}

TEST(Catalog, CoversEachFieldOfASnapshotOnce) {
  const Snapshot snapshot;
  std::set<const void*> fields;
  std::size_t bytes = 2 * sizeof(std::string);  // The endpoint and the group.
  for (const Metric& metric : Catalog()) {
    std::visit(
        [&](auto field) {
          EXPECT_TRUE(fields.insert(&(snapshot.*field)).second) << metric.name;
          bytes += sizeof(snapshot.*field);
        },
        metric.field);
  }
  EXPECT_EQ(bytes, sizeof snapshot);
}

TEST(Catalog, ReferencePageIsCurrent) {
  constexpr std::array kTypes = {"gauge", "counter", "histogram"};
  std::string table = "| Metric | Type | Label | Meaning |\n|---|---|---|---|\n";
  for (const Metric& metric : Catalog()) {
    table += fmt::format(
        "| `{}` | {} | {} | {} |\n", metric.name, kTypes[static_cast<std::size_t>(TypeOf(metric))],
        metric.label.empty() ? "" : fmt::format("`{}`", metric.label), metric.help);
  }
  for (const Family* family : kFamilies) {
    table += fmt::format(
        "| `{}` | {} | {} | {} |\n", family->name, kTypes[static_cast<std::size_t>(family->type)],
        family->labels.empty() ? "" : fmt::format("`{}`", fmt::join(family->labels, "`, `")),
        family->help);
  }
  testing::ExpectGeneratedTable("metrics.md", table);
}

}  // namespace
}  // namespace tensorferry::metrics
