#include "channel/route.h"

#include <gtest/gtest.h>

#include "channel/embedded/embedded_channel.h"
#include "support/errors.h"

namespace tensorferry::channel {
namespace {

// Takes any payload on the given kinds of memory, each under its own path.
class KindsChannel final : public Channel {
 public:
  KindsChannel(std::string_view name, std::map<MemoryKind, Path> paths)
      : Channel({.name = name}), paths_(std::move(paths)) {}

  std::optional<Path> PathFor(const PayloadType& type) const override {
    if (!paths_.contains(type.kind)) return std::nullopt;
    return paths_.at(type.kind);
  }
  std::shared_ptr<Offer> MakeOffer(PeerId, Payload, bool) override { return nullptr; }
  OpenedOffer Open(const ReceivedOffer&) override { return {}; }

 private:
  const std::map<MemoryKind, Path> paths_;
};

class RouteTest : public ::testing::Test {
 protected:
  Route Allowing(std::initializer_list<Path> paths) {
    Route route{.channels = {&embedded, &near, &far}};
    for (const Path path : paths) route.paths = route.paths.With(path);
    return route;
  }

  EmbeddedChannel embedded;
  KindsChannel near{"near", {{MemoryKind::kArena, Path::kShm}, {MemoryKind::kSpill, Path::kFile}}};
  KindsChannel far{"far",
                   {{MemoryKind::kArena, Path::kInline},
                    {MemoryKind::kSpill, Path::kInline},
                    {MemoryKind::kHeap, Path::kInline}}};
};

TEST_F(RouteTest, EachKindOfMemoryTakesTheBestChannelWhosePathIsAllowed) {
  const Route route = Allowing({Path::kShm, Path::kInline});
  EXPECT_EQ(route.Choose({kMiB, MemoryKind::kArena})->channel, &near);
  EXPECT_EQ(route.Choose({kMiB, MemoryKind::kSpill})->channel, &far);
  EXPECT_FALSE(route.Choose({kMiB, MemoryKind::kDevice}));
}

TEST_F(RouteTest, TheArenaIsNotUsedWhereSpillingGetsABetterChannel) {
  const Route route = Allowing({Path::kFile, Path::kInline});
  EXPECT_EQ(route.Best()->path, Path::kFile);
  EXPECT_FALSE(route.MayStage(MemoryKind::kArena, kMiB));
  EXPECT_TRUE(route.MayStage(MemoryKind::kHeap, kMiB));
  EXPECT_TRUE(Allowing({Path::kInline}).MayStage(MemoryKind::kArena, kMiB));
}

TEST_F(RouteTest, OnlyASmallPayloadWithNoBacklogSkipsItsSlot) {
  const Route route = Allowing({Path::kShm, Path::kInline});
  EXPECT_TRUE(route.TakesScratch(kMaxEmbeddedBytes));
  EXPECT_FALSE(route.TakesScratch(kMaxEmbeddedBytes + 1));
  EXPECT_FALSE(route.TakesScratch(kMaxEmbeddedBytes, 1024));
  EXPECT_FALSE(Allowing({Path::kShm}).TakesScratch(1));
  EXPECT_TRUE(Allowing({}).TakesScratch(0));
}

TEST_F(RouteTest, AnEmbeddedPayloadMustHaveTheSizeThatItClaims) {
  EXPECT_EQ(embedded.Open({.descriptor = "four", .size = 4}).payload.size, 4U);
  EXPECT_TRUE(testing::Raises<Corrupt>([&] { embedded.Open({.descriptor = "four", .size = 5}); }));
}

}  // namespace
}  // namespace tensorferry::channel
