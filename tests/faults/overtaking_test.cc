// Messages that pass one that waits for room, with `on_full: wait`.

#include "faults/fixture.h"

namespace tensorferry::testing {
namespace {

class Overtaking : public Faults {
 protected:
  Overtaking() { SetPeerTimeout(kLongPeerTimeout); }

  static void Restrict(Config& config) {
    config.arena_max = 32 * kMiB;
    config.on_full = OnFull::kWait;
  }

  // The large one needs the whole arena, so it would never come if another had taken any of it.
  void ExpectToPass(bool at_sender) {
    Restrict(at_sender ? sending : receiving);
    Worker sender("sender", sending);
    Worker receiver("receiver", receiving);
    const Batch held{.size = 16 * kMiB, .request = "held"};
    sender.Deliver(receiver.address(), held);
    receiver.Hold(held);

    sender.Run([to = receiver.address()](Self& self) {
      const auto send = [&](std::uint64_t size, std::uint64_t seed, const char* request) {
        return self->Send(to.str(), {PatternTensor(size, seed)},
                          {.request_id = request, .key = std::to_string(seed), .blocking = false});
      };
      const Delivery large = send(32 * kMiB, 0, "a");
      const Delivery behind = send(kMiB, 1, "a");
      send(128, 2, "b").Wait();
      send(kMiB, 3, "c").Wait();
      EXPECT_FALSE(large.done() || behind.done());
    });
    EXPECT_EQ((at_sender ? sender : receiver).Stat("path_fallbacks_total", "overtaking"), 1);

    receiver.Release();
    receiver.Run([](Self& self) {
      for (const char* key : {"0", "1"}) {
        const Message message = self->Recv({.request_id = "a", .timeout = 60s});
        EXPECT_EQ(message.key(), key);
        EXPECT_TRUE(Intact(message));
      }
    });
    receiver.Receive({.size = 128, .first = 2, .request = "b"});
    receiver.Receive({.size = kMiB, .first = 3, .request = "c"});
    sender.Flush();
    EXPECT_TRUE(Drains(sender));
    EXPECT_TRUE(Drains(receiver));
  }
};

TEST_F(Overtaking, AtAFullSender) { ExpectToPass(true); }

TEST_F(Overtaking, AtAFullReceiver) {
  Use(Path::kInline);
  ExpectToPass(false);
}

// The later ones are more than its heap holds, so they could pass only by taking the arena.
TEST_F(Overtaking, AReceiverWithLittleRoomCanReadInTheOrderSent) {
  Use(Path::kInline);
  Restrict(receiving);
  receiving.heap_max = 2 * kMiB;
  receiving.inbox_max = 64 * kMiB;
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  static constexpr std::array kSizes = {24 * kMiB, 24 * kMiB, 30 * kMiB, 32 * kMiB,
                                        3 * kMiB,  20 * kKiB, kMiB};
  sender.Run([to = receiver.address()](Self& self) {
    for (std::size_t i = 0; i < kSizes.size(); ++i) {
      self->Send(to.str(), {PatternTensor(kSizes.at(i), i)},
                 {.request_id = std::to_string(i), .blocking = false});
    }
  });
  for (std::size_t i = 0; i < kSizes.size(); ++i)
    receiver.Receive({.size = kSizes.at(i), .first = i, .request = std::to_string(i)});
  sender.Flush();
}

}  // namespace
}  // namespace tensorferry::testing
