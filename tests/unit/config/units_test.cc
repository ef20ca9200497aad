#include "config/units.h"

#include <gmock/gmock.h>

#include <map>
#include <random>

#include "support/errors.h"

namespace tensorferry::config {
namespace {

using namespace std::chrono_literals;
using ::testing::HasSubstr;
using testing::Refusal;

TEST(Size, ReadsWhatPeopleType) {
  const std::map<std::string, std::uint64_t> sizes = {
      {"0", 0},
      {"1048576", kMiB},
      {"1_048_576", kMiB},
      {"12 bytes", 12},
      {"256MiB", 256 * kMiB},
      {"256Mi", 256 * kMiB},
      {"256mib", 256 * kMiB},
      {" 256\u00a0MiB\r\n", 256 * kMiB},
      {"1.5 GB", 1'500'000'000},
      {"1.1gb", 1'100'000'000},
      {"2G", 2'000'000'000},
      {"1g", kGiB},
      {"64m", 64 * kMiB},
      {"4k", 4096},
      {".5Ti", 512 * kGiB},
      {"1.073741824e+09", kGiB},
      {"9223372036854775807", 9'223'372'036'854'775'807},
  };
  for (const auto& size : sizes) EXPECT_EQ(ParseSize(size.first), size.second) << size.first;
}

TEST(Size, RefusesTheRest) {
  for (const char* text : {"", "MiB", "-1", "-0.5GiB", "nan", "inf", "1,5GB", "1,000", "1 000",
                           "0x10", "1XB", "1GiBs", "1G1M", "50%", ".", "1e99999"}) {
    EXPECT_THAT(Refusal([&] { ParseSize(text); }), HasSubstr("expected a size such as")) << text;
  }
  EXPECT_THAT(Refusal([] { ParseSize("1.5"); }), HasSubstr("whole number"));
  for (const char* text : {"9223372036854775808", "18446744073709551617", "8192PiB", "1e300"}) {
    EXPECT_THAT(Refusal([&] { ParseSize(text); }), HasSubstr("under 8192PiB")) << text;
  }
}

TEST(Duration, ReadsWhatPeopleType) {
  const std::map<std::string, Duration> durations = {
      {"0", 0s},         {"300", 300s},  {"0.25", 250ms},     {"300s", 300s},
      {"5m", 5min},      {"1m30s", 90s}, {"1h 30m", 90min},   {"250ms", 250ms},
      {"1.5h", 90min},   {"2d", 48h},    {"5 minutes", 5min}, {"10 SEC", 10s},
      {"7\u00b5s", 7us}, {"1ns", 1ns},   {"1m0.5s", 60500ms}};
  for (const auto& row : durations) EXPECT_EQ(ParseDuration(row.first), row.second) << row.first;
}

TEST(Duration, RefusesTheRest) {
  for (const char* text :
       {"", "s", "-1s", "1m-30s", "nan", "inf", "1m30", "30s1m", "1s1s", "1,5s", "5:00", "1 2"}) {
    EXPECT_THAT(Refusal([&] { ParseDuration(text); }), HasSubstr("expected a duration such as"))
        << text;
  }
  EXPECT_THAT(Refusal([] { ParseDuration("1e12"); }), HasSubstr("under 292 years"));
}

TEST(Units, ExactTextReadsBack) {
  EXPECT_EQ(ExactSize(256 * kMiB), "256MiB");
  EXPECT_EQ(ExactDuration(250ms), "250ms");
  EXPECT_EQ(ExactDuration(0s), "0s");
  EXPECT_EQ(ParseDuration(ExactDuration(Duration::max())), Duration::max());
  std::mt19937_64 random(1);
  for (int i = 0; i < 2000; ++i) {
    const std::uint64_t shift = random() % 63;
    const std::uint64_t value = (random() >> 1U >> shift) << (random() % (shift + 1));
    ASSERT_EQ(ParseSize(ExactSize(value)), value);
    ASSERT_EQ(ParseDuration(ExactDuration(Duration(value))), Duration(value));
  }
}

}  // namespace
}  // namespace tensorferry::config
