#include "base/text.h"

#include <gtest/gtest.h>

#include <cerrno>
#include <vector>

#include "tensorferry/error.h"
#include "tensorferry/tensor.h"

namespace tensorferry::base {
namespace {

using namespace std::chrono_literals;

TEST(Text, PrintableKeepsUtf8) {
  const std::string text = "caf\u00e9 \u65e5\u672c \U0001f600 \\";
  EXPECT_EQ(Printable(text), text);
}

TEST(Text, PrintableEscapesWhatCouldForgeALine) {
  EXPECT_EQ(Printable(std::string("a\n\x1b\x7f\0", 5)), R"(a\x0a\x1b\x7f\x00)");
  EXPECT_EQ(Printable("\xc2\x85"), R"(\xc2\x85)");
  EXPECT_EQ(Printable("\u2028"), R"(\xe2\x80\xa8)");
}

TEST(Text, PrintableEscapesMalformedUtf8) {
  EXPECT_EQ(Printable("\xff"), R"(\xff)");
  EXPECT_EQ(Printable("\xe6\x97"), R"(\xe6\x97)");                  // Cut short.
  EXPECT_EQ(Printable("\xe0\x80\xaf"), R"(\xe0\x80\xaf)");          // Overlong.
  EXPECT_EQ(Printable("\xed\xa0\x80"), R"(\xed\xa0\x80)");          // A surrogate.
  EXPECT_EQ(Printable("\xf4\x90\x80\x80"), R"(\xf4\x90\x80\x80)");  // Past the last code point.
}

TEST(Text, EscapeKeepsDifferentTextsApart) { EXPECT_NE(Escape("\n"), Escape(R"(\x0a)")); }

TEST(Text, QuoteShowsWhereTextEnds) {
  EXPECT_EQ(Quote("it's"), R"('it\'s')");
  EXPECT_EQ(Quote(std::string(201, 'a')), "'" + std::string(200, 'a') + "'...");
}

TEST(Text, FormatsFigures) {
  EXPECT_EQ(FormatBytes(12), "12 B");
  EXPECT_EQ(FormatBytes(1536 * kMiB), "1.5 GiB");
  EXPECT_EQ(FormatBytes(UINT64_MAX), "16 EiB");
  EXPECT_EQ(FormatDuration(250ms), "250ms");
  EXPECT_EQ(FormatDuration(30s), "30s");
  EXPECT_EQ(FormatErrno(ENOSPC), "ENOSPC (No space left on device)");
}

TEST(DType, HasTheUsualNames) {
  EXPECT_EQ(ToString(kBFloat16), "bfloat16");
  EXPECT_EQ(ToString(kBool), "bool");
  EXPECT_EQ(ToString(kFloat4E2M1FNx2), "float4_e2m1fn_x2");
  EXPECT_EQ(ToString(DType{200, 8}), "dtype(200, 8, 1)");
}

std::uint64_t SizeOf(DType dtype, const std::vector<std::int64_t>& shape) {
  return ByteSize(dtype, shape);
}

TEST(DType, ByteSizeCoversScalarsEmptyAndPackedTensors) {
  EXPECT_EQ(SizeOf(kFloat32, {}), 4);
  EXPECT_EQ(SizeOf(kFloat32, {3, 0, 5}), 0);
  EXPECT_EQ(SizeOf(kBFloat16, {65536, 65536}), 8 * kGiB);
  EXPECT_EQ(SizeOf(kFloat4E2M1FNx2, {3}), 3);
  EXPECT_EQ(SizeOf(DType{0, 4}, {3}), 2);
}

TEST(DType, ByteSizeRefusesImpossibleTensors) {
  constexpr std::int64_t kHuge = 1'000'000'000'000;
  EXPECT_THROW(SizeOf(kFloat32, {-1}), InvalidArgument);
  EXPECT_THROW(SizeOf(DType{0, 0}, {1}), InvalidArgument);
  EXPECT_THROW(SizeOf(kFloat32, {kHuge, kHuge}), InvalidArgument);
  EXPECT_THROW(SizeOf(kFloat32, {0, kHuge, kHuge}), InvalidArgument);
}

TEST(Error, RaisesAsTheClassOfItsCode) {
  EXPECT_THROW(Error(ErrorCode::kPeerLost, "gone").Raise(), PeerLost);
  EXPECT_THROW(Error(ErrorCode::kClosed, "shut").Raise(), Closed);
  EXPECT_EQ(ToString(ErrorCode::kPeerLost), "peer_lost");
}

}  // namespace
}  // namespace tensorferry::base
