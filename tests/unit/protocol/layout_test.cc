#include "protocol/layout.h"

#include <gtest/gtest.h>

#include <limits>
#include <string>
#include <vector>

#include "protocol/limits.h"
#include "support/errors.h"

namespace tensorferry::protocol {
namespace {

using testing::Raises;
using Shape = std::vector<std::int64_t>;

::testing::AssertionResult Refuses(Layout& layout, std::string_view why, const std::string& name,
                                   const Shape& shape, std::optional<std::uint64_t> offset = {},
                                   DType dtype = kUInt8) {
  return Raises<InvalidArgument>([&] { layout.Add(name, dtype, shape, offset); }, {why});
}

TEST(Layout, AlignsEachTensor) {
  Layout layout(3);
  layout.Add("a", kFloat32, Shape{3});
  layout.Add("none", kFloat32, Shape{0, 9});
  layout.Add("scalar", kFloat64, {});
  EXPECT_EQ(layout[2].offset, kTensorAlignment);
  EXPECT_EQ(layout.end(), kTensorAlignment + 8);
  EXPECT_EQ(layout.nbytes(), 20U);
}

TEST(Layout, HoldsTheMostTensorsAndNoMore) {
  Layout layout(kMaxTensors);
  for (std::size_t i = 0; i < kMaxTensors; ++i) layout.Add(std::to_string(i), kUInt8, {});
  EXPECT_EQ(layout.Find("65535"), 65535U);
  EXPECT_EQ(layout.Find("65536"), std::nullopt);
  EXPECT_TRUE(Raises<InvalidArgument>([] { return Layout(kMaxTensors + 1); }, {"65537", "65536"}));
}

TEST(Layout, TakesATensorAtEveryLimitAndRefusesOnePast) {
  Layout layout(2);
  const std::string name(kMaxNameBytes, 'n');
  Shape shape(kMaxRank, 1);
  shape[0] = kMaxPayloadBytes;
  EXPECT_TRUE(Refuses(layout, "1025 bytes", name + "n", {}));
  EXPECT_TRUE(Refuses(layout, "rank is 33", "t", Shape(kMaxRank + 1, 1)));
  EXPECT_TRUE(Refuses(layout, "64 GiB", "t", {shape[0] + 1}));
  layout.Add(name, kUInt8, shape);
  EXPECT_EQ(layout.end(), kMaxPayloadBytes);
  EXPECT_TRUE(Refuses(layout, "64 GiB", "t", {1}));
}

TEST(Layout, RefusesWhatCannotBeAndStaysAsItWas) {
  Layout layout(2);
  layout.Add("a", kUInt8, Shape{16});
  EXPECT_TRUE(Refuses(layout, "two tensors", "a", {1}));
  EXPECT_TRUE(Refuses(layout, "64 GiB", "b", {2}, std::numeric_limits<std::uint64_t>::max()));
  EXPECT_TRUE(Refuses(layout, "extent -1", "b", {-1}));
  EXPECT_TRUE(Refuses(layout, "overflows", "b", {1LL << 32, 1LL << 32}));
  EXPECT_TRUE(Refuses(layout, "overflows", "b", {0, 1LL << 32, 1LL << 32}));
  EXPECT_TRUE(Refuses(layout, "no bits", "b", {1}, {}, DType{1, 0}));
  EXPECT_EQ(layout.size(), 1U);
  EXPECT_EQ(layout.end(), 16U);
}

Layout Select(const std::vector<Selection>& select) {
  Layout layout(3);
  layout.Add("rows", kFloat32, Shape{10, 3});
  layout.Add("nibbles", DType{17, 4}, Shape{4, 3});
  layout.Add("scalar", kFloat32, {});
  return layout.Select(select);
}

TEST(Layout, SelectsRowsWhereTheyLie) {
  const Layout part = Select({{"scalar"}, {"nibbles", 2}, {"rows", 4, 6}});
  ASSERT_EQ(part.size(), 3U);
  EXPECT_EQ(part[0].offset, 48U);
  EXPECT_EQ(part[0].nbytes, 24U);
  EXPECT_EQ(part[0].shape[0], 2);
  EXPECT_EQ(part[1].offset, kTensorAlignment + 3);
  EXPECT_EQ(part[2].name, "scalar");
}

TEST(Layout, RefusesASelectionThatIsNotThere) {
  const auto refuses = [](std::string_view why, const std::vector<Selection>& select) {
    return Raises<InvalidArgument>([&] { Select(select); }, {why});
  };
  EXPECT_TRUE(refuses("no such tensor", {{"other"}}));
  EXPECT_TRUE(refuses("twice", {{"rows", 0, 1}, {"rows", 1, 2}}));
  EXPECT_TRUE(refuses("[0, 11)", {{"rows", 0, 11}}));
  EXPECT_TRUE(refuses("[-1, 10)", {{"rows", -1}}));
  EXPECT_TRUE(refuses("[3, 2)", {{"rows", 3, 2}}));
  EXPECT_TRUE(refuses("no rows", {{"scalar", 0, 0}}));
  EXPECT_TRUE(refuses("inside a byte", {{"nibbles", 1}}));
}

}  // namespace
}  // namespace tensorferry::protocol
