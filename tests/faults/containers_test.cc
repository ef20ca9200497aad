// Host names, process numbers, users and groups, as containers mix them.

#include <sys/stat.h>
#include <unistd.h>

#include "faults/fixture.h"

namespace tensorferry::testing {
namespace {

class Containers : public Faults {
 protected:
  void SetUp() override { REQUIRE_PRIVILEGE(CanIsolate(), "make namespaces"); }

  static Worker::Place OnHost(const char* name) {
    return {.prepare = [name] { SetHostName(name); }};
  }

  // Two deployments whose workers have the same names.
  void ExpectNoCrossTalk(const Config& theirs, const Worker::Place& place) {
    Worker our_sender("sender", sending);
    Worker our_receiver("receiver", receiving);
    Worker their_sender("sender", theirs, place);
    Worker their_receiver("receiver", theirs, place);
    our_sender.Deliver("receiver", {.first = 10, .count = 3});
    their_sender.Deliver("receiver", {.first = 20, .count = 3});
    EXPECT_EQ(our_receiver.Receive({.first = 10, .count = 3}), Path::kShm);
    EXPECT_EQ(their_receiver.Receive({.first = 20, .count = 3}), Path::kShm);
    for (Worker* receiver : {&our_receiver, &their_receiver}) {
      EXPECT_EQ(receiver->Stat("inbox_messages"), 0);
      EXPECT_EQ(receiver->Stat("peer_up"), 1);
    }
    our_receiver.Exit();
    EXPECT_ANY_THROW(our_sender.Send("receiver", {.timeout = 200ms}));
  }
};

TEST_F(Containers, OneHostNameWithSeparateRunDirsGoesInlineAndSaysWhy) {
  receiving.run_dir = other_node.shm.path();
  receiving.listen = kAnyPort;
  Worker sender("sender", sending, OnHost("same"));
  Worker receiver("receiver", receiving, OnHost("same"));
  sender.Deliver(receiver.address(), {.count = 2});
  EXPECT_EQ(receiver.Receive({.count = 2}), Path::kInline);

  EXPECT_EQ(sender.Logged({"reaches 'receiver' by inline", "run_dir"}), 1);
  EXPECT_EQ(sender.Stat("path_fallbacks_total", "remote"), 1);
  sender.Run([](Self& self) {
    const PeerStatus status = self->peers().at(0);
    EXPECT_EQ(status.path, Path::kInline);
    EXPECT_EQ(status.reason, "it does not share this run_dir");
  });
}

TEST_F(Containers, TwoHostNamesWithOneRunDirUseShmEvenWhenDialledByTcp) {
  receiving = other_node.config();
  sending.run_dir = receiving.run_dir = node.shm.path() + "/shared";
  receiving.listen = kAnyPort;
  Worker sender("sender", sending, OnHost("left"));
  Worker receiver("receiver", receiving, OnHost("right"));
  sender.Deliver(receiver.address());
  EXPECT_EQ(receiver.Receive(), Path::kShm);
  EXPECT_EQ(sender.Stat("path_fallbacks_total"), 0);
}

TEST_F(Containers, ASharedRunDirIsEnoughBetweenNetworkNamespaces) {
  const Network elsewhere;
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving, {.prepare = [&] { elsewhere.Enter(); }});
  sender.Deliver("receiver");
  EXPECT_EQ(receiver.Receive(), Path::kShm);
}

TEST_F(Containers, DeploymentsOfOneUserAreKeptApartByTheirGroups) {
  Config theirs = node.config();
  theirs.group = "theirs";
  ExpectNoCrossTalk(theirs, {});
}

TEST_F(Containers, DeploymentsOfTwoUsersAreKeptApartWithTheSameSettings) {
  for (const TempDir* dir : {&node.shm, &node.spill})
    ASSERT_EQ(::chmod(dir->path().c_str(), 01777), 0);
  ExpectNoCrossTalk(node.config(), {.prepare = [] { BecomeUser(kOtherUser); }});
}

TEST_F(Containers, ATakenNameIsRefusedUntilItsOwnerIsDead) {
  Worker sender("sender", sending);
  Worker owner("decode", receiving);
  const auto clash = [&] { const Worker second("decode", receiving, {.as_pid_one = true}); };
  EXPECT_TRUE(Raises<ConfigError>(clash, {"'decode' is taken", "group 'default'"}));
  owner.Stop();
  EXPECT_TRUE(Raises<ConfigError>(clash, {"'decode' is taken"}));
  owner.Continue();
  sender.Deliver("decode");
  EXPECT_EQ(owner.Receive(), Path::kShm);

  owner.Kill();
  EXPECT_NO_THROW(clash());
}

TEST_F(Containers, PeersThatAreEachPidOneShareMemoryAndSweepOnlyTheDead) {
  const Worker::Place alone{.as_pid_one = true};
  Worker sender("sender", sending, alone);
  Worker receiver("receiver", receiving, alone);
  for (Worker* each : {&sender, &receiver})
    EXPECT_EQ(each->Run([](Self&) { return ::getpid(); }), 1);
  sender.Deliver("receiver");
  EXPECT_EQ(receiver.Hold(), Path::kShm);
  const auto files_of_the_living = RunDirFiles();

  Worker("victim", sending, alone).Kill();
  ASSERT_NE(RunDirFiles(), files_of_the_living);
  receiver.Stop();
  Worker("sweeper", sending, alone).Exit();
  receiver.Continue();
  EXPECT_EQ(RunDirFiles(), files_of_the_living);

  Worker newcomer("newcomer", sending, alone);
  newcomer.Deliver("receiver", {.first = 1});
  EXPECT_EQ(receiver.Hold({.first = 1}), Path::kShm);
  receiver.Release();
}

}  // namespace
}  // namespace tensorferry::testing
