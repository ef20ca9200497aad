// Direct copies, bounce buffers and the gather kernel.

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>

#include "device/cuda/gather_kernel.h"
#include "gpu/gpu.h"
#include "support/warnings.h"

namespace tensorferry::testing {
namespace {

class Routes : public GpuTest {
 protected:
  // Through a message and back into another tensor. Returns whether that took bounce buffers.
  bool Bounces(std::uint64_t size) {
    Endpoint sender("sender", config);
    Endpoint receiver("receiver", config);
    const TensorRef source = stream.Pattern(size, 1);
    const TensorRef target = stream.Pattern(size, 0);
    sender.Send("receiver", {source});
    receiver.Recv({.timeout = kPatient})["x"].CopyTo(OutOf(target)).Wait(kPatient);
    EXPECT_TRUE(stream.Holds(target, 1));
    EXPECT_LE(sender.stats().at("bounce_buffer_bytes"), 16 * kMiB);
    return sender.stats().at("bounce_buffer_bytes") > 0;
  }
};

TEST_F(Routes, AnArenaIsRegisteredByTheFirstDeviceTensorAndReachedDirectly) {
  Endpoint sender("sender", config);
  Endpoint receiver("receiver", config);
  sender.Send("receiver", {PatternTensor(kMiB, 1)});
  const Message message = receiver.Recv({.timeout = kPatient});
  EXPECT_EQ(sender.stats().at("cuda_registered_bytes"), 0);
  ASSERT_TRUE(Eventually(
      [&] { return sender.metrics_text().find("owner=\"peer\"} 0\n") == std::string::npos; }));

  const TensorRef tensor = stream.Pattern(kMiB, 0);
  message["x"].CopyTo(OutOf(tensor));
  sender.Send("receiver", {tensor});
  EXPECT_TRUE(HasPattern(receiver.Recv({.timeout = kPatient})["x"].bytes(), kMiB, 1));
  EXPECT_GT(sender.stats().at("cuda_registered_bytes"), 0);
  EXPECT_TRUE(Mentions(sender.metrics_text(), {"via=\"direct\"} 2097152", "via=\"bounce\"} 0"}));
}

TEST_F(Routes, ACallersOwnCopyFromAViewIsOverWhenItReturns) {
  config.cuda_device = 0;
  Endpoint endpoint("", config);
  const Message message = endpoint.Get(endpoint.Put({stream.Pattern(kMiB, 1)}));
  ASSERT_GT(endpoint.stats().at("cuda_registered_bytes"), 0);
  const device::Context& context = device::Context::Of(0);
  const device::Context::Scope scope(context);
  CUpointer_attribute asked = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  unsigned type = 0;
  void* answer = &type;
  TF_CUDA_CHECK(context, cuPointerGetAttributes, 1, &asked, &answer,
                reinterpret_cast<CUdeviceptr>(message["x"].data()));
  EXPECT_EQ(type, 0) << "the driver takes the view for pinned memory";
}

TEST_F(Routes, SpilledBytesGoThroughAFewBounceBuffers) {
  config.paths = {Path::kFile};
  EXPECT_TRUE(Bounces(41 * kMiB));
}

TEST_F(Routes, SegmentsOverThePinBudgetStillWork) {
  config.pin_max = kMiB;
  EXPECT_TRUE(Bounces(9 * kMiB));
}

TEST_F(Routes, OneMessageTakesTensorsFromTheHostAndSeveralDevices) {
  int devices = 0;
  TF_CUDA_CHECK(device::Context::Of(0), cuDeviceGetCount, &devices);
  const Stream second(std::min(devices - 1, 1));
  Endpoint endpoint("", config);
  const Message message = endpoint.Get(endpoint.Put(
      {stream.Pattern(kMiB, 1, "a"), PatternTensor(77, 2, "b"), second.Pattern(kMiB + 1, 3, "c")}));
  const TensorRef a = second.Pattern(kMiB, 0, "a");
  const TensorRef b = stream.Pattern(77, 0, "b");
  const TensorRef c = PatternTensor(kMiB + 1, 0, "c");
  message.CopyTo({OutOf(a), OutOf(b), OutOf(c)}).Wait(kPatient);
  EXPECT_TRUE(second.Holds(a, 1));
  EXPECT_TRUE(stream.Holds(b, 2));
  EXPECT_TRUE(HasPattern({static_cast<const std::byte*>(c.data), kMiB + 1}, kMiB + 1, 3));
}

// A view of up to four axes, with gaps, in any order and direction, perhaps with pages.
TensorRef RandomView(std::mt19937_64& random, std::span<const std::byte> storage) {
  const auto below = [&](std::int64_t count) {
    return static_cast<std::int64_t>(random() % count);
  };
  const std::array dtypes = {kUInt8, kFloat16, kInt32, kInt64};
  TensorRef view{.name = "x", .dtype = dtypes.at(below(4))};
  const std::int64_t rank = 1 + below(4);
  std::vector<std::int64_t> order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  if (below(2) == 0) std::shuffle(order.begin(), order.end(), random);
  view.shape.resize(rank);
  view.strides.resize(rank);
  std::int64_t step = 1;
  std::int64_t first = below(2) * below(5);
  for (const std::int64_t axis : order) {
    view.shape[axis] = 1 + below(8);
    view.strides[axis] = below(5) == 0 ? -step : step;
    if (view.strides[axis] < 0) first += step * (view.shape[axis] - 1);
    step *= view.shape[axis] + below(2);
  }
  view.data = storage.data() + first * view.dtype.bits / 8;
  if (below(2) == 0) {
    view.pages = PageList{.axis = static_cast<int>(below(rank))};
    view.pages->indices.resize(view.shape[view.pages->axis]);
    std::iota(view.pages->indices.begin(), view.pages->indices.end(), 0);
    std::shuffle(view.pages->indices.begin(), view.pages->indices.end(), random);
    view.pages->indices.resize(1 + below(std::ssize(view.pages->indices)));
  }
  return view;
}

// The offset in `storage` of each element, by plain counting.
std::vector<std::int64_t> Offsets(const TensorRef& view, std::span<const std::byte> storage) {
  std::vector<std::int64_t> offsets = {static_cast<const std::byte*>(view.data) - storage.data()};
  for (int axis = 0; axis < std::ssize(view.shape); ++axis) {
    std::vector<std::int64_t> places(view.shape[axis]);
    std::iota(places.begin(), places.end(), 0);
    if (view.pages && view.pages->axis == axis) places = view.pages->indices;
    std::vector<std::int64_t> finer;
    for (const std::int64_t offset : offsets) {
      for (const std::int64_t place : places) {
        finer.push_back(offset + place * view.strides[axis] * view.dtype.bits / 8);
      }
    }
    offsets = std::move(finer);
  }
  return offsets;
}

void GatherAndScatterRandomViews(Endpoint& endpoint, const Stream& stream, int count) {
  std::vector<std::byte> storage(64 * kKiB);
  FillPattern(storage, 1);
  const std::vector<std::byte> blank(storage.size());
  for (int seed = 0; seed < count; ++seed) {
    std::mt19937_64 random(seed);
    const TensorRef view = RandomView(random, storage);
    std::vector<std::byte> packed;
    std::vector<std::byte> scattered = blank;
    for (const std::int64_t offset : Offsets(view, storage)) {
      std::copy_n(&storage[offset], view.dtype.bits / 8, std::back_inserter(packed));
      std::copy_n(&storage[offset], view.dtype.bits / 8, &scattered[offset]);
    }
    TensorRef blank_view = view;
    blank_view.data = blank.data() + (static_cast<const std::byte*>(view.data) - storage.data());
    for (const Placement* place :
         std::initializer_list<const Placement*>{nullptr, &kHostPlacement}) {
      const auto put = [&](const TensorRef& tensor, std::span<const std::byte> bytes) {
        return place != nullptr ? place->Put(tensor, bytes) : stream.Put(tensor, bytes);
      };
      const Tensor got = endpoint.Get(endpoint.Put({put(view, storage)}))["x"];
      ASSERT_TRUE(std::ranges::equal(got.bytes(), packed)) << "seed " << seed;
      const TensorRef target = put(blank_view, blank);
      got.CopyTo(OutOf(target)).Wait(kPatient);
      std::vector<std::byte> whole(blank.size());
      CopyTensor({.data = target.owner.get(),
                  .dtype = kUInt8,
                  .shape = {std::ssize(whole)},
                  .device = target.device},
                 {"", whole.data(), kUInt8, {std::ssize(whole)}})
          .Wait(kPatient);
      ASSERT_TRUE(whole == scattered) << "seed " << seed;
    }
  }
}

TEST_F(Routes, AnyViewIsGatheredAndScatteredAlikeOnHostAndDevice) {
  Endpoint endpoint("", config);
  GatherAndScatterRandomViews(endpoint, stream, 150);
}

TEST_F(Routes, WithoutTheKernelViewsAreCopiedRunByRun) {
  REQUIRE_STAND_IN();
  const Warnings warnings;
  FailCalls("cuModuleLoadData", CUDA_ERROR_INVALID_PTX);
  Endpoint endpoint("", config);
  GatherAndScatterRandomViews(endpoint, stream, 8);
  EXPECT_EQ(warnings.Count({"CUDA_ERROR_INVALID_PTX", "a run at a time"}), 1);
}

TEST_F(Routes, OnAFullGpuViewsAreCopiedRunByRun) {
  REQUIRE_STAND_IN();
  Endpoint endpoint("", config);
  TensorRef column = stream.Pattern(kKiB, 1);
  column.shape = {16};
  column.strides = {64};
  FailCalls("cuMemAlloc", CUDA_ERROR_OUT_OF_MEMORY);
  const Tensor slowly = endpoint.Get(endpoint.Put({column}))["x"];
  EXPECT_EQ(DriverCount("cuLaunchKernel"), 0);
  FailCalls("cuMemAlloc", CUDA_SUCCESS, 0, 0);
  EXPECT_TRUE(
      std::ranges::equal(endpoint.Get(endpoint.Put({column}))["x"].bytes(), slowly.bytes()));
  EXPECT_EQ(DriverCount("cuLaunchKernel"), 1);
}

TEST_F(Routes, ThousandsOfPagesTakeAFewDriverCalls) {
  constexpr std::int64_t kCount = 4500;  // More than the scratch memory holds.
  constexpr std::int64_t kPage = 4096;
  Endpoint endpoint("", config);
  TensorRef source = stream.Pattern(kCount * kPage, 1);
  TensorRef target = stream.Pattern(kCount * kPage, 0);
  source.shape = target.shape = {kCount, kPage};
  source.pages.emplace().indices.resize(kCount);
  std::iota(source.pages->indices.begin(), source.pages->indices.end(), 0);
  std::shuffle(source.pages->indices.begin(), source.pages->indices.end(), std::mt19937_64(kCount));
  target.pages = source.pages;
  endpoint.Get(endpoint.Put({source}))["x"].CopyTo(OutOf(target)).Wait(kPatient);
  EXPECT_TRUE(stream.Holds(target, 1));
  if (!LoadDriver()) return;
  EXPECT_EQ(DriverCount("cuLaunchKernel"), 4);
  EXPECT_LT(DriverCount("cuMemcpyDtoHAsync") + DriverCount("cuMemcpyHtoDAsync"), 30);

  std::ranges::sort(source.pages->indices);
  const std::int64_t copies = DriverCount("cuMemcpyDtoHAsync");
  endpoint.Put({source});
  EXPECT_EQ(DriverCount("cuMemcpyDtoHAsync") - copies, 1) << "neighbours are merged";
}

TEST(Kernel, NvidiasAssemblerAcceptsIt) {
  const std::string assembler = CUDA_INCLUDE_DIR "/../bin/ptxas";
  if (!std::filesystem::exists(assembler)) GTEST_SKIP() << "there is no " << assembler;
  const TempDir dir;
  std::ofstream(dir.path() + "/kernel.ptx") << device::kGatherPtx;
  const std::string command = fmt::format(
      "cd '{}' && '{}' --warning-as-error -arch sm_90 kernel.ptx", dir.path(), assembler);
  // NOLINTNEXTLINE(concurrency-mt-unsafe,bugprone-command-processor)
  EXPECT_EQ(std::system(command.c_str()), 0);
}

}  // namespace
}  // namespace tensorferry::testing
