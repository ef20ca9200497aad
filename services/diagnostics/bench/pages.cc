// A paged cache beside a dense tensor of the same size, in host memory.

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "diagnostics/bench/comparison.h"
#include "diagnostics/bench/contender.h"
#include "diagnostics/common/helpers.h"

namespace tensorferry::diagnostics::bench {

std::vector<std::int64_t> ShuffledPages(std::int64_t count) {
  std::vector<std::int64_t> pages(count);
  std::iota(pages.begin(), pages.end(), 0);
  std::shuffle(pages.begin(), pages.end(), std::mt19937_64(count));
  return pages;
}

Comparisons ComparePages(std::uint64_t bytes, std::uint64_t rounds, const Config& config) {
  Endpoint endpoint({}, config);
  Comparisons results{"host memory"};
  for (const std::int64_t count : {4096, 32'768}) {
    const std::vector<std::int64_t> shape = {count, static_cast<std::int64_t>(bytes) / 2 / count};
    const std::uint64_t size = ByteSize(kBFloat16, shape);
    const TensorRef dense = RandomTensors(1, shape, 1).at(0);
    TensorRef paged = dense;
    paged.pages = PageList{ShuffledPages(count)};
    std::vector<std::byte> cache(size);
    const auto move = [&](const TensorRef& source) {
      std::ranges::fill(cache, std::byte{});
      const Duration time = Time([&] {
        endpoint.Send(endpoint.name(), {source});
        endpoint.Recv({.timeout = kWaitTimeout})
            .at(0)
            .CopyTo(
                {.data = cache.data(), .dtype = kBFloat16, .shape = shape, .pages = source.pages});
      });
      if (std::memcmp(cache.data(), dense.data, size) != 0) throw Corrupt("the pages differ");
      return time;
    };
    results.jobs.push_back(
        Comparison{"gather and scatter " + std::to_string(count) + " pages",
                   size,
                   {{"dense", [&] { return move(dense); }}, {"paged", [&] { return move(paged); }}}}
            .Measure(rounds));
  }
  return results;
}

}  // namespace tensorferry::diagnostics::bench
