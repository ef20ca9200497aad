// Two nodes that may not spill, and that send to each other at once.

#include <cstring>
#include <utility>

#include "faults/fixture.h"

namespace tensorferry::testing {
namespace {

class TwoWay : public Faults {
 protected:
  TwoWay() {
    Use(Path::kInline);
    sending.listen = kAnyPort;
    for (Config* config : {&sending, &receiving}) {
      config->arena_max = 64 * kMiB;
      config->on_full = OnFull::kWait;
      config->send_timeout = 15s;
    }
    SetPeerTimeout(kLongPeerTimeout);
  }

  // Each fills its arena with the batch before the other's first descriptor arrives.
  void Cross(const Batch& batch) {
    Worker a("a", sending);
    Worker b("b", receiving);
    ExpectToWork(a, b);
    ExpectToWork(b, a);
    for (Worker* each : {&a, &b}) {
      each->Start([batch, to = (each == &a ? b : a).address()](Self& self) {
        std::vector<Buffer> buffers;
        for (std::uint64_t seed = 0; seed < batch.count; ++seed) {
          buffers.push_back(self->Empty({static_cast<std::int64_t>(batch.size)}, kUInt8));
          std::memcpy(buffers.back().data(), PatternTensor(batch.size, seed).data, batch.size);
        }
        ASSERT_TRUE(Eventually([&] { return self.finishing.load(); }));
        for (const Buffer& buffer : std::exchange(buffers, {}))
          self->Send(to.str(), {buffer.Ref("x")});
      });
    }
    for (Worker* each : {&a, &b})
      ASSERT_TRUE(each->Reaches("arena_live_slots", static_cast<double>(batch.count)));
    for (Worker* each : {&a, &b}) each->Finish();
    for (Worker* each : {&a, &b})
      each->Start([batch](Self& self) {
        for (std::uint64_t seed = 0; seed < batch.count; ++seed) self.Receive({batch.size, seed});
      });
    for (Worker* each : {&a, &b}) each->Finish();
    for (Worker* each : {&a, &b}) {
      each->Flush();
      EXPECT_TRUE(Drains(*each));
    }
  }
};

TEST_F(TwoWay, MessagesOfMoreThanHalfAnArenaBothArrive) { Cross({.size = 40 * kMiB}); }

TEST_F(TwoWay, ManyMessagesThatFillBothArenasAllArrive) { Cross({.size = 8 * kMiB, .count = 8}); }

TEST_F(TwoWay, ASendIsNotKeptOutByAnUnreadMessage) {
  Worker a("a", sending);
  Worker b("b", receiving);
  const Batch batch{.size = 40 * kMiB};
  a.Deliver(b.address(), batch);
  b.Deliver(a.address(), batch);
  a.Receive(batch);
  b.Receive(batch);
  EXPECT_EQ(b.Stat("path_fallbacks_total", "two_way"), 1);
}

}  // namespace
}  // namespace tensorferry::testing
