// A cancel at each stage of a message's life.

#include "faults/fixture.h"
#include "faults/proxy.h"

namespace tensorferry::testing {
namespace {

void Cancel(Worker& worker, const Text& request) {
  worker.Run([request](Self& self) { self->Cancel(request.str()); });
}

void ExpectBaseline(Worker& worker) {
  for (const char* gauge : {"arena_live_slots", "spill_bytes", "heap_bytes", "held_bytes",
                            "inbox_messages", "tickets", "tracked_requests"}) {
    EXPECT_TRUE(worker.Reaches(gauge, 0));
  }
  EXPECT_TRUE(Eventually([&] { return MappedSegments(worker) == 0; }));
}

class Cancels : public OnEveryPath {
 protected:
  Cancels() {
    for (Config* config : {&sending, &receiving}) {
      config->ttl = 2s;  // How long the tables remember a request.
      config->arena_idle = 100ms;
    }
  }
};
ON_EVERY_PATH(Cancels);

TEST_P(Cancels, AtEveryStageLeaveNothingBehind) {
  receiving.inbox_max = 2 * kMiB;
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  const Text to = receiver.address();
  const auto finish = [&] { sender.Finish(); };

  // While the send waits for a peer that is not there.
  sender.Start([](Self& self) { self.Send("nobody", {.request = "unreached"}); });
  Cancel(sender, "unreached");
  EXPECT_TRUE(Raises<Cancelled>(finish, {"'unreached'"}));

  // With a view, a full inbox, a ticket, and a send that waits for credit.
  sender.Deliver(to, {.request = "spread"});
  receiver.Hold({.request = "spread"});
  sender.Deliver(to, {.first = 1, .count = 2, .request = "spread"});
  sender.Run([](Self& self) { self->Put({PatternTensor(kMiB, 0)}, {.request_id = "spread"}); });
  sender.Start([to](Self& self) { self.Send(to.str(), {.request = "spread"}).Wait(); });
  Cancel(receiver, "spread");
  EXPECT_TRUE(Raises<Cancelled>(finish, {"'spread'"}));
  EXPECT_TRUE(sender.Reaches("tickets", 0));

  // On its way to a stopped receiver, with the cancel behind it.
  receiver.Stop();
  sender.Send(to, {.request = "chased"});
  Cancel(sender, "chased");
  receiver.Continue();
  EXPECT_TRUE(Raises<Cancelled>([&] {
    receiver.Run(
        [](Self& self) { self->Recv({.request_id = "chased", .key = "none", .timeout = 30s}); });
  }));

  // Arriving after the receiver has cancelled.
  Cancel(receiver, "late");
  EXPECT_TRUE(Raises<Cancelled>(
      [&] { sender.Run([to](Self& self) { self.Send(to.str(), {.request = "late"}).Wait(); }); }));

  ExpectToWork(sender, receiver);
  receiver.Release();  // A cancel takes nothing from under a view.
  ExpectBaseline(sender);
  ExpectBaseline(receiver);
}

TEST_P(Cancels, ThatRaceWithSendsLeaveNothingBehind) {
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  for (std::uint64_t round = 0; round < 40; ++round) {
    const Text request = "r" + std::to_string(round);
    sender.Start([request, to = receiver.address()](Self& self) {
      for (;; ++self.progress) self.Send(to.str(), {.size = 1500 * kKiB, .request = request});
    });
    ASSERT_TRUE(sender.Progresses(round % 3));
    if (round % 2 == 0) receiver.Receive({.size = 1500 * kKiB, .request = request});
    Cancel(round % 2 == 0 ? receiver : sender, request);
    EXPECT_TRUE(Raises<Cancelled>([&] { sender.Finish(); }));
  }
  sender.Flush();
  ExpectToWork(sender, receiver);
  ExpectBaseline(sender);
  ExpectBaseline(receiver);
}

TEST_F(Faults, ACancelStopsAMessageThatIsHalfPulled) {
  Use(Path::kInline);
  sending.channels = {"chunked"};
  SetPeerTimeout(kLongPeerTimeout);
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  Proxy proxy(receiver.address());
  proxy.StallAt(3 * kMiB);
  sender.Send(proxy.address(), {.size = 24 * kMiB, .request = "r1"});
  ASSERT_TRUE(Eventually([&] { return proxy.faults() == 1; }));
  EXPECT_EQ(receiver.Stat("arena_live_slots"), 1);

  Cancel(receiver, "r1");
  EXPECT_TRUE(Drains(receiver));
  proxy.Resume();
  EXPECT_TRUE(Drains(sender));
  ExpectToWork(sender, receiver);
}

}  // namespace
}  // namespace tensorferry::testing
