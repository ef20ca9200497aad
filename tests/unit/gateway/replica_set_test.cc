#include "gateway/replica_set.h"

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
    replicas_.Tick([](std::uint64_t) { return false; });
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

  // The candidates for one stage of a new route, best first.
  std::vector<std::uint64_t> Choose(int position = 0) {
    pb::Route route;
    replicas_.Choose(spec_.pipelines[0], route);
    std::vector<std::uint64_t> instances;
    for (const pb::Party& party : route.hops(position).replicas())
      instances.push_back(party.instance());
    return instances;
  }

  std::string Unready() const {
    const std::string* stage = replicas_.FirstUnreadyStage(spec_.pipelines[0]);
    return stage == nullptr ? "none" : *stage;
  }

  testing::Sandbox sandbox_;
  const pipeline::Spec spec_ = TwoStages();
  pipeline::Service service_{"gateway", QuietConfig(sandbox_)};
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
  replicas_.ForgetAllBut({3});
  EXPECT_EQ(Unready(), "a");
}

TEST_F(Choosing, EqualReplicasTakeTurnsAndARouteNamesThree) {
  Report(9, Ready("b"));
  for (std::uint64_t instance = 1; instance <= 4; ++instance) Report(instance, Ready("a"));
  std::set<std::uint64_t> chosen;
  for (int i = 0; i < 4; ++i) chosen.insert(Choose().at(0));
  EXPECT_THAT(chosen, ElementsAre(1, 2, 3, 4));
  EXPECT_EQ(Choose().size(), 3);
}

TEST_F(Choosing, TheLeastBusyComesFirstCountingOtherGatewaysRequests) {
  Report(9, Ready("b"));
  pb::Status shared = Ready("a");
  shared.set_other_requests(3);
  Report(1, shared);
  Report(2, Ready("a"));
  Report(3, Ready("a"));
  replicas_.AddLoad(2, 2);
  EXPECT_THAT(Choose(), ElementsAre(3, 2, 1));
}

TEST_F(Choosing, TheNodeOfTheStageBeforeComesFirstUntilItsReplicaIsFull) {
  pb::Status far_a = Ready("a");
  pb::Status far_b = Ready("b");
  far_a.set_node("far");
  far_b.set_node("far");
  Report(1, far_a);
  Report(2, Ready("b"));
  Report(3, far_b);
  replicas_.AddLoad(3, 3);
  EXPECT_THAT(Choose(1), ElementsAre(3, 2));
  replicas_.AddLoad(3, 1);
  EXPECT_THAT(Choose(1), ElementsAre(2, 3));
}

TEST_F(Choosing, AReplicaThatHasNotAnsweredComesAfterAFullOne) {
  Report(9, Ready("b"));
  Report(1, Ready("a"));
  Report(2, Ready("a"));
  replicas_.AddLoad(2, 4);
  service_.NoteUnanswered(1);
  EXPECT_THAT(Choose(), ElementsAre(2, 1));
}

}  // namespace
}  // namespace tensorferry::gateway
