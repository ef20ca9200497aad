// Gets of part of a ticket, and into the caller's memory.

#include <algorithm>
#include <bit>
#include <numeric>
#include <vector>

#include "conformance/fixture.h"

namespace tensorferry::testing {
namespace {

using Numbers = std::vector<std::int32_t>;

// A cache of [blocks, tokens, heads, head size], in which each element is its own index.
constexpr std::int64_t kCacheBlocks = 96, kTokens = 16, kHeads = 8, kHeadSize = 64;

Numbers Counting(std::int64_t count) {
  Numbers numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

Numbers HeadsOfBlocks(const std::vector<std::int64_t>& blocks, int first_head, int end_head) {
  Numbers numbers;
  for (const std::int64_t block : blocks) {
    for (std::int64_t token = block * kTokens; token < (block + 1) * kTokens; ++token) {
      for (std::int64_t i = first_head * kHeadSize; i < end_head * kHeadSize; ++i)
        numbers.push_back(static_cast<std::int32_t>(token * kHeads * kHeadSize + i));
    }
  }
  return numbers;
}

TensorRef Over(const Numbers& numbers, std::vector<std::int64_t> shape) {
  return {"kv", numbers.data(), kInt32, std::move(shape)};
}

TensorOut Into(const TensorRef& tensor) {
  return {
      tensor.name,  const_cast<void*>(tensor.data), tensor.dtype, tensor.shape, {}, tensor.owner,
      tensor.device};
}

::testing::AssertionResult HoldsPattern(const TensorRef& tensor, std::uint64_t seed) {
  const std::uint64_t size = ByteSize(tensor.dtype, tensor.shape);
  std::vector<std::byte> bytes(size);
  CopyTensor(tensor, {"", bytes.data(), tensor.dtype, tensor.shape}).Wait(kPatient);
  return HasPattern(bytes, size, seed);
}

TEST_P(Conformance, AReaderOfTwoOfEightHeadsReceivesAQuarter) {
  receiver_config.checksum = true;
  const Numbers all = Counting(kCacheBlocks * kTokens * kHeads * kHeadSize);
  const std::string ticket = sender().Put({Placed(
      Over(all, {kCacheBlocks, kTokens, kHeads, kHeadSize}), std::as_bytes(std::span(all)))});
  {
    const Tensor heads = receiver().Get(ticket, {.select = {{"kv", {}, {}, {{}, {2, 4}}}}})["kv"];
    EXPECT_TRUE(std::ranges::equal(heads.shape(),
                                   std::vector<std::int64_t>{kCacheBlocks, kTokens, 2, kHeadSize}));
    std::vector<std::int64_t> blocks(kCacheBlocks);
    std::iota(blocks.begin(), blocks.end(), 0);
    const Numbers expected = HeadsOfBlocks(blocks, 2, 4);
    EXPECT_TRUE(std::ranges::equal(heads.bytes(), std::as_bytes(std::span(expected))));
  }
  EXPECT_EQ(receiver().stats().at("received_bytes_total"), std::span(all).size_bytes() / 4);
  EXPECT_TRUE(AllSlotsReturn());
}

TEST_P(Conformance, RefusesSlicesOutsideATensorAndKeepsItsTicket) {
  TensorRef tensor = Source(kMiB, 1);
  tensor.shape = {1024, 1024};
  const std::string ticket = sender().Put({tensor});
  const auto get = [&](std::vector<Slice> inner) {
    return receiver().Get(ticket, {.select = {{"x", {}, {}, std::move(inner)}}});
  };
  EXPECT_TRUE(Raises<InvalidArgument>([&] { get({{0, 1025}}); }, {"'x'", "1025", "axis 1"}));
  EXPECT_TRUE(Raises<InvalidArgument>([&] { get({{-1}}); }, {"'x'", "-1"}));
  EXPECT_TRUE(Raises<InvalidArgument>([&] { get({{5, 4}}); }, {"'x'"}));
  EXPECT_TRUE(Raises<InvalidArgument>([&] { get({{}, {}}); }, {"'x'", "3 axes"}));
  EXPECT_TRUE(Raises<InvalidArgument>([&] { get(std::vector<Slice>(1000)); }, {"'x'", "axes"}));
  EXPECT_EQ(get({{7, 7}})["x"].nbytes(), 0);
}

TEST_P(Conformance, GetsSomeHeadsOfSomeBlocksIntoPages) {
  const Numbers all = Counting(kCacheBlocks * kTokens * kHeads * kHeadSize);
  const std::string ticket = sender().Put(
      {Over(all, {kCacheBlocks, kTokens, kHeads, kHeadSize}), Source(kKiB, 1, "rest")});
  Numbers cache(8 * kTokens * 2 * kHeadSize, -1);
  const TensorRef placed =
      Placed(Over(cache, {8, kTokens, 2, kHeadSize}), std::as_bytes(std::span(cache)));
  TensorOut target = Into(placed);
  target.pages = PageList{{5, 3, 1, 6, 4, 2}};
  const Message message =
      receiver().Get(ticket, {.select = {{"kv", 90, {}, {{}, {6}}}, {"rest"}}, .into = {target}});
  EXPECT_EQ(message.size(), 1);
  EXPECT_TRUE(Holds(message["rest"], kKiB, 1));

  Numbers expected = cache;
  std::ranges::copy(HeadsOfBlocks({92, 95, 91, 94, 90, 93}, 6, 8),
                    &expected[kTokens * 2 * kHeadSize]);
  CopyTensor(placed, {"kv", cache.data(), kInt32, placed.shape}).Wait(kPatient);
  EXPECT_TRUE(cache == expected);
}

TEST_P(Conformance, GetsLargeTensorsIntoTargetsAndHoldsNothing) {
  const std::uint64_t size = 9 * kMiB + 3;
  const std::string ticket =
      sender().Put({Source(size, 1, "a"), Source(size, 2, "b")}, {.meta = "m"});
  const TensorRef a = Source(size, 0, "a");
  const TensorRef b = Source(size, 0, "b");
  const Message message = receiver().Get(ticket, {.into = {Into(b), Into(a)}});
  EXPECT_TRUE(HoldsPattern(a, 1));
  EXPECT_TRUE(HoldsPattern(b, 2));
  EXPECT_EQ(message.meta(), "m");
  EXPECT_EQ(message.size(), 0);
  EXPECT_TRUE(AllSlotsReturn());
}

TEST_P(Conformance, TargetsOfATicketWithAnyNumberOfReadersNeedNoRoom) {
  const std::uint64_t size = 3 * kMiB + 3;
  const TensorRef a = Source(size, 1, "a");
  TensorRef tied = a;
  tied.name = "tied";
  const std::string ticket =
      sender().Put({a, Source(7, 2, "small"), Source(size, 3, "b"), Source(kKiB, 4, "rest"), tied},
                   {.readers = std::nullopt});
  const TensorRef to_a = Source(size, 0, "a");
  const TensorRef to_small = Source(7, 0, "small");
  const TensorRef to_b = Source(size, 0, "b");
  TensorOut to_tied = Into(to_a);
  to_tied.name = "tied";
  const Message message =
      receiver().Get(ticket, {.into = {Into(to_b), Into(to_a), to_tied, Into(to_small)}});
  EXPECT_TRUE(HoldsPattern(to_a, 1));
  EXPECT_TRUE(HoldsPattern(to_small, 2));
  EXPECT_TRUE(HoldsPattern(to_b, 3));
  EXPECT_TRUE(Holds(message["rest"], kKiB, 4));
  EXPECT_EQ(std::bit_cast<std::uintptr_t>(message["rest"].bytes().data()) % 64, 0);
  if (path() != Path::kRdma && !to_a.device) {
    EXPECT_LT(receiver().stats().at("arena_used_bytes"), kMiB);
  }
}

TEST_P(Conformance, ATensorThatIsTiedToOneWithATargetIsNoViewOfThatTarget) {
  const TensorRef a = Source(kMiB, 1, "a");
  TensorRef tied = a;
  tied.name = "tied";
  const std::string ticket = sender().Put({a, tied}, {.readers = std::nullopt});
  std::vector<std::byte> target(kMiB);
  const Message message = receiver().Get(ticket, {.into = {{"a", target.data(), kUInt8, {kMiB}}}});
  EXPECT_TRUE(HasPattern(target, kMiB, 1));
  std::ranges::fill(target, std::byte{0});
  EXPECT_TRUE(Holds(message["tied"], kMiB, 1));
}

TEST_P(Conformance, OfTwoTensorsWithOneTargetTheLastIsWritten) {
  const std::uint64_t size = 5 * kMiB;
  const std::string ticket =
      sender().Put({Source(size, 1, "a"), Source(size, 2, "b")}, {.readers = std::nullopt});
  const TensorRef to_b = Source(size, 0, "b");
  TensorOut to_a = Into(to_b);
  to_a.name = "a";
  receiver().Get(ticket, {.into = {Into(to_b), to_a}});
  EXPECT_TRUE(HoldsPattern(to_b, 1));
}

TEST_P(Conformance, ATargetThatDoesNotFitCostsNeitherTheTicketNorAnotherTarget) {
  const std::uint64_t size = 9 * kMiB;
  const std::string ticket = sender().Put({Source(size, 1, "a"), Source(kKiB, 2, "b")});
  const TensorRef a = Source(size, 0, "a");
  const auto get = [&](const TensorRef& other) {
    receiver().Get(ticket, {.into = {Into(a), Into(other)}});
  };
  EXPECT_TRUE(Raises<InvalidArgument>([&] { get(Source(1, 0, "b")); }, {"'b'", "uint8[1]"}));
  EXPECT_TRUE(Raises<InvalidArgument>([&] { get(Source(1, 0, "c")); }, {"'c'"}));
  EXPECT_TRUE(Raises<InvalidArgument>([&] { get(a); }, {"'a'", "two targets"}));
  EXPECT_TRUE(HoldsPattern(a, 0));
  EXPECT_EQ(sender().stats().at("tickets"), 1);
  EXPECT_EQ(receiver().stats().at("received_bytes_total"), 0);
  get(Source(kKiB, 0, "b"));
  EXPECT_TRUE(HoldsPattern(a, 1));
}

}  // namespace
}  // namespace tensorferry::testing
