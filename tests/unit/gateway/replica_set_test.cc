#include "gateway/routing/replica_set.h"

#include <gmock/gmock.h>

#include <vector>

#include "unit/gateway/fixture.h"

namespace tensorferry::gateway {
namespace {

using ::testing::ElementsAre;

class Choosing : public ::testing::Test {
 protected:
  // The first tick learns which replicas are listed.
  Choosing() {
    replicas_.Tick([](const ReplicaSet::Replica&) { return false; });
  }

  pb::Status Ready(const std::string& stage) const {
    pb::Status status;
    status.set_address(stage);
    status.set_stage(stage);
    status.set_state(pb::STATE_READY);
    status.set_node(service_.node());
    status.set_concurrency(4);
    return status;
  }

  void Report(std::uint64_t instance, const pb::Status& status) {
    replicas_.OnStatus({.name = "worker", .instance = instance}, status);
  }

  std::uint64_t Choose(const std::string& node = "") {
    return replicas_.Choose("a", node.empty() ? service_.node() : node)->instance();
  }

  std::string Unready() const {
    const std::string* stage = replicas_.FirstUnreadyStage(spec_.pipelines[0]);
    return stage == nullptr ? "none" : *stage;
  }

  testing::Sandbox sandbox_;
  const pipeline::Spec spec_ = TwoStages();
  pipeline::Service service_{"gateway", QuietConfig(sandbox_), Duration::zero()};
  ReplicaSet replicas_{spec_, service_};
};

TEST_F(Choosing, AStageIsReadyWhileAListedReplicaIs) {
  Report(1, Ready("a"));
  pb::Status status = Ready("b");
  status.set_address("a");  // This worker is listed for another stage than it runs.
  Report(2, status);
  EXPECT_EQ(Unready(), "b");
  status = Ready("b");
  Report(3, status);
  EXPECT_EQ(Unready(), "none");
  status.set_state(pb::STATE_DRAINING);
  Report(3, status);
  EXPECT_EQ(Unready(), "b");
  replicas_.ForgetLost({3});
  EXPECT_EQ(Unready(), "a");
}

TEST_F(Choosing, EqualReplicasTakeTurns) {
  for (std::uint64_t instance = 1; instance <= 4; ++instance) Report(instance, Ready("a"));
  std::set<std::uint64_t> chosen;
  for (int i = 0; i < 4; ++i) chosen.insert(Choose());
  EXPECT_THAT(chosen, ElementsAre(1, 2, 3, 4));
}

TEST_F(Choosing, TheLeastBusyComesFirstCountingOthersLoadButNotPausedRequests) {
  pb::Status shared = Ready("a");
  shared.set_other_load(3);
  Report(1, shared);
  Report(2, Ready("a"));
  replicas_.Find(2)->load = 2;
  EXPECT_EQ(Choose(), 2);
  replicas_.Find(2)->load = 9;
  EXPECT_EQ(Choose(), 1);
  pb::Status paused = Ready("a");
  paused.set_paused_requests(8);
  Report(2, paused);
  EXPECT_EQ(Choose(), 2);
}

TEST_F(Choosing, TheNodeOfTheStageBeforeComesFirstUntilItsReplicaIsFull) {
  pb::Status far = Ready("a");
  far.set_node("far");
  Report(2, Ready("a"));
  Report(3, far);
  replicas_.Find(3)->load = 3;
  EXPECT_EQ(Choose("far"), 3);
  replicas_.Find(3)->load = 4;
  EXPECT_EQ(Choose("far"), 2);
}

TEST_F(Choosing, ASilentReplicaComesAfterAFullOneAndADrainingOneOnlyAlone) {
  pb::Status draining = Ready("a");
  draining.set_state(pb::STATE_DRAINING);
  Report(3, draining);
  EXPECT_EQ(Choose(), 3);
  Report(1, Ready("a"));
  Report(2, Ready("a"));
  replicas_.Find(2)->load = 4;
  replicas_.Find(1)->heard -= std::chrono::seconds(2);
  EXPECT_EQ(Choose(), 2);
}

}  // namespace
}  // namespace tensorferry::gateway
