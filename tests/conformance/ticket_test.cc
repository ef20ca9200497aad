#include <cstring>
#include <future>

#include "conformance/fixture.h"

namespace tensorferry::testing {
namespace {

TEST_P(Conformance, GivesATicketToOneReader) {
  for (const std::uint64_t size : {std::uint64_t{0}, kKiB, 3 * kMiB}) {
    const std::string ticket = sender().Put({Source(size, 1)}, {.request_id = "r", .meta = "m"});
    EXPECT_LT(ticket.size(), 128);
    const Message message = receiver().Get(ticket);
    EXPECT_TRUE(Holds(message["x"], size, 1));
    EXPECT_TRUE(message["x"].writable());
    EXPECT_EQ(message.path(), size <= kKiB ? Path::kInline : path());
    EXPECT_EQ(message.request_id(), "r");
    EXPECT_EQ(message.meta(), "m");
    EXPECT_FALSE(receiver().TryRecv());
    EXPECT_TRUE(Raises<Expired>([&] { receiver().Get(ticket); }, {"'sender'"}));
  }
  EXPECT_TRUE(AllSlotsReturn());
}

TEST_P(Conformance, CountsDistinctReaders) {
  Endpoint second = NewReceiver("second");
  const std::string ticket = sender().Put({Source(kMiB, 1)}, {.readers = 2});
  for (Endpoint* reader : {&receiver(), &receiver(), &second}) {
    const Tensor tensor = reader->Get(ticket)["x"];
    EXPECT_TRUE(Holds(tensor, kMiB, 1));
    EXPECT_EQ(tensor.writable(), copies() || path() == Path::kGpu);
  }
  EXPECT_TRUE(Raises<Expired>([&] { NewReceiver("third").Get(ticket); }));
  EXPECT_TRUE(AllSlotsReturn());
}

TEST_P(Conformance, KeepsATicketForAnyNumberUntilItIsDropped) {
  const std::string ticket = sender().Put({Source(kMiB, 1)}, {.readers = std::nullopt});
  const Tensor held = receiver().Get(ticket)["x"];
  EXPECT_TRUE(Holds(sender().Get(ticket)["x"], kMiB, 1));
  receiver().Drop(ticket);
  sender().Drop(ticket);
  EXPECT_TRUE(Raises<Expired>([&] { receiver().Get(ticket); }));
  Send(kMiB, 2);
  EXPECT_TRUE(Receives(kMiB, 2));
  EXPECT_TRUE(Holds(held, kMiB, 1));
}

TEST_P(Conformance, RenewsATicketUntilItsTtlPasses) {
  const std::string ticket = sender().Put({Source(kMiB, 1)}, {.ttl = kPatient});
  sender().Renew(ticket);
  receiver().Renew(ticket, 1ms);
  EXPECT_TRUE(Reaches(sender(), "expired_total", 1));
  EXPECT_TRUE(Raises<Expired>([&] { receiver().Get(ticket); }));
  EXPECT_TRUE(Raises<Expired>([&] { receiver().Renew(ticket); }));
  EXPECT_TRUE(Raises<Expired>([&] { sender().Renew(ticket); }));
  EXPECT_TRUE(AllSlotsReturn());
}

TEST_P(Conformance, GetsSelectedRows) {
  receiver_config.checksum = true;
  TensorRef keys = Source(kMiB, 1, "k");
  keys.shape = {1024, 1024};
  const std::string ticket = sender().Put({Source(kMiB, 2, "q"), keys, Source(kKiB, 3, "v")});
  EXPECT_TRUE(Raises<InvalidArgument>([&] { receiver().Get(ticket, {.select = {{"absent"}}}); },
                                      {"'absent'"}));
  EXPECT_TRUE(Raises<InvalidArgument>(
      [&] {
        receiver().Get(ticket, {.select = {{"k", 0, 1025}}});
      },
      {"1025"}));

  const Message message = receiver().Get(ticket, {.select = {{"v"}, {"k", 100, 356}}});
  ASSERT_EQ(message.size(), 2);
  EXPECT_EQ(message.path(), host_path());
  ASSERT_EQ(message["k"].shape()[0], 256);
  const TensorRef whole = PatternTensor(kMiB, 1);
  EXPECT_EQ(std::memcmp(message["k"].data(), static_cast<const char*>(whole.data) + 100 * kKiB,
                        256 * kKiB),
            0);
  EXPECT_TRUE(Holds(message["v"], kKiB, 3));
  EXPECT_EQ(receiver().stats().at("received_bytes_total"), 257 * kKiB);
}

TEST_P(Conformance, GetsByKeyBeforeOrAfterThePut) {
  const Target owner = sender().address();
  EXPECT_TRUE(Raises<Timeout>([&] { receiver().Get(owner, "k", {.timeout = 200ms}); }, {"'k'"}));
  auto early = std::async(std::launch::async, [&] { return receiver().Get(owner, "k"); });
  sender().Put({Source(kMiB, 1)}, {.key = "k"});
  EXPECT_TRUE(Holds(early.get()["x"], kMiB, 1));
  EXPECT_TRUE(Raises<Expired>([&] { receiver().Get(owner, "k"); }, {"'k'"}));

  sender().Put({Source(kMiB, 2)}, {.key = "k"});
  EXPECT_TRUE(Raises<InvalidArgument>([&] { sender().Put({}, {.key = "k"}); }, {"'k'"}));
  EXPECT_TRUE(Holds(receiver().Get(owner, "k")["x"], kMiB, 2));
}

TEST_P(Conformance, AnswersAGetThoughTheInboxIsFull) {
  receiver_config.inbox_max = kMiB;
  Send(kMiB, 1).Wait();
  EXPECT_TRUE(Holds(receiver().Get(sender().Put({Source(2 * kMiB, 2)}))["x"], 2 * kMiB, 2));
  EXPECT_TRUE(Receives(kMiB, 1));
}

TEST_P(Conformance, NeverServesAnOldTicketFromARestartedOwner) {
  const std::string ticket = sender().Put({Source(kMiB, 1)});
  if (!sender_config.listen.empty()) sender_config.listen = sender().address();
  sender().Close();
  Endpoint restarted("sender", sender_config);
  restarted.Put({Source(kMiB, 2)});
  EXPECT_TRUE(Raises<PeerLost>([&] { receiver().Get(ticket); }));
}

TEST_P(Conformance, TryGetDoesNotWaitForThePut) {
  EXPECT_FALSE(receiver().TryGet("nobody", "k"));
  Send(1, 1).Wait(kPatient);
  const Peer owner = Recv().sender();
  EXPECT_FALSE(receiver().TryGet(owner, "k"));
  sender().Put({Source(kMiB, 2)}, {.key = "k"});
  EXPECT_TRUE(Holds(receiver().TryGet(owner, "k").value()["x"], kMiB, 2));
  EXPECT_TRUE(AllSlotsReturn());
  EXPECT_THROW(receiver().TryGet(owner, "k"), Expired);
}

}  // namespace
}  // namespace tensorferry::testing
