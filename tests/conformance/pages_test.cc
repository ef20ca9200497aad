// Gathering pages and scattering into them.

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "conformance/fixture.h"

namespace tensorferry::testing {
namespace {

constexpr std::int64_t kPages = 3000;
constexpr std::int64_t kPerPage = 12;

// Keys and values, as in a KV cache: [2, pages, elements].
TensorRef CacheOver(const std::vector<std::int32_t>& values) {
  return {"kv", values.data(), kInt32, {2, kPages, kPerPage}};
}

// In no order, apart from one long run.
std::vector<std::int64_t> SomePages(std::uint64_t seed) {
  std::vector<std::int64_t> pages(kPages);
  std::iota(pages.begin(), pages.end(), 0);
  std::shuffle(pages.begin() + 300, pages.end(), std::mt19937_64(seed));
  pages.resize(2000);
  return pages;
}

TEST_P(Conformance, MovesPagesFromOneCacheIntoAnother) {
  std::vector<std::int32_t> values(2 * kPages * kPerPage);
  std::iota(values.begin(), values.end(), 0);
  TensorRef source = Placed(CacheOver(values), std::as_bytes(std::span(values)));
  source.pages = PageList{SomePages(1), 1};
  sender().Send(receiver().address(), {source});
  const Message message = Recv();
  EXPECT_EQ(message["kv"].shape()[1], 2000);

  std::vector<std::int32_t> expected(values.size(), -1);
  const TensorRef cache = Placed(CacheOver(expected), std::as_bytes(std::span(expected)));
  const PageList free_pages{SomePages(2), 1};
  message
      .CopyTo({{"kv",
                const_cast<void*>(cache.data),
                kInt32,
                cache.shape,
                {},
                cache.owner,
                cache.device,
                free_pages}})
      .Wait(kPatient);

  for (const std::int64_t half : {std::int64_t{0}, kPages}) {
    for (std::size_t i = 0; i < free_pages.indices.size(); ++i) {
      std::copy_n(&values[(half + source.pages->indices[i]) * kPerPage], kPerPage,
                  &expected[(half + free_pages.indices[i]) * kPerPage]);
    }
  }
  CopyTensor(cache, {"kv", values.data(), kInt32, cache.shape}).Wait(kPatient);
  EXPECT_TRUE(values == expected);
}

TEST_P(Conformance, MovesALargeCacheOfPagesOfAnOddSize) {
  constexpr std::int64_t kSize = 4500;
  TensorRef source = PatternTensor(kPages * kSize, 1);
  const TensorRef target = PatternTensor(kPages * kSize, 2);
  source.shape = {kPages, kSize};
  source.pages.emplace().indices.resize(kPages);
  std::iota(source.pages->indices.rbegin(), source.pages->indices.rend(), 0);
  sender().Send(receiver().address(), {source});
  const Tensor tensor = Recv()["x"];
  EXPECT_TRUE(HasPattern(tensor.bytes().last(kSize), kSize, 1));
  tensor.CopyTo({.data = const_cast<void*>(target.data),
                 .dtype = kUInt8,
                 .shape = source.shape,
                 .pages = source.pages});
  EXPECT_TRUE(
      HasPattern({static_cast<const std::byte*>(target.data), kPages * kSize}, kPages * kSize, 1));
}

TEST_P(Conformance, RefusesWrongPagesAndTargetsBeforeWritingAny) {
  TensorRef source = Source(64 * kKiB, 1);
  source.shape = {64, 1024};
  const auto send = [&](PageList pages) {
    source.pages = std::move(pages);
    sender().Send(receiver().address(), {source});
  };
  EXPECT_TRUE(Raises<InvalidArgument>([&] { send({{0, 64}}); }, {"'x'", "page 64"}));
  EXPECT_TRUE(Raises<InvalidArgument>([&] { send({{-1}}); }, {"'x'", "page -1"}));
  EXPECT_TRUE(Raises<InvalidArgument>([&] { send({{0}, 2}); }, {"'x'", "axis 2"}));
  send({});
  EXPECT_EQ(Recv()["x"].nbytes(), 0);
  send({{5, 5}});
  const Message message = Recv();

  const TensorRef cache = Source(64 * kKiB, 2);
  const TensorOut good{"x",          const_cast<void*>(cache.data),
                       kUInt8,       {64, 1024},
                       {},           nullptr,
                       cache.device, PageList{{1, 2}}};
  const auto refuses = [&](const auto& spoil, std::string_view why) {
    TensorOut bad = good;
    spoil(bad);
    return Raises<InvalidArgument>([&] { message.CopyTo({good, bad}); }, {why});
  };
  EXPECT_TRUE(refuses(
      [](TensorOut& out) {
        out.pages->indices = {3, 3};
      },
      "page 3 is a target twice"));
  EXPECT_TRUE(refuses([](TensorOut& out) { out.pages->indices = {3}; }, "uint8[1, 1024]"));
  EXPECT_TRUE(refuses([](TensorOut& out) { out.dtype = kInt8; }, "are int8"));
  EXPECT_TRUE(refuses([](TensorOut& out) { out.strides = {1, 1}; }, "overlap"));
  EXPECT_TRUE(refuses([](TensorOut& out) { out.name = "y"; }, "'y'"));
  sender().Send(receiver().address(), {cache});
  EXPECT_TRUE(Receives(64 * kKiB, 2));
}

}  // namespace
}  // namespace tensorferry::testing
