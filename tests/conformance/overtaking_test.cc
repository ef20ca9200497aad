// A message passes those of other requests, and never one of its own.

#include <vector>

#include "conformance/fixture.h"

namespace tensorferry::testing {
namespace {

SendOptions Later(const char* request_id) {
  return {.request_id = request_id, .timeout = kPatient, .blocking = false};
}

TEST_P(Conformance, SmallAndMediumMessagesPassOneThatWaitsForCredit) {
  receiver_config.inbox_max = 4 * kMiB;
  Send(4 * kMiB, 1, {.request_id = "full"}).Wait(kPatient);
  const Delivery waiting = Send(4 * kMiB, 2, Later("a"));
  const Delivery behind = Send(128, 3, Later("a"));

  Send(128, 4, {.request_id = "b", .timeout = kPatient}).Wait(kPatient);
  Send(128, 5, Later("b")).Wait(kPatient);
  Send(200 * kKiB, 6, Later("c")).Wait(kPatient);
  EXPECT_FALSE(waiting.staged() || behind.staged());

  // Those that have passed lie unread, and do not keep it out.
  EXPECT_TRUE(Receives(4 * kMiB, 1, {.request_id = "full"}));
  EXPECT_TRUE(Receives(4 * kMiB, 2, {.request_id = "a"}));
  EXPECT_TRUE(Receives(128, 3, {.request_id = "a"}));
  EXPECT_TRUE(Receives(128, 4));
  EXPECT_TRUE(Receives(128, 5));
  EXPECT_TRUE(Receives(200 * kKiB, 6));
}

TEST_P(Conformance, MediumMessagesCannotTakeTheCreditOfSmallOnes) {
  receiver_config.inbox_max = 4 * kMiB;
  for (int i = 0; i < 32; ++i) Send(128 * kKiB, i, {.request_id = "a"});
  EXPECT_TRUE(Raises<Timeout>([&] { Send(128 * kKiB, 0, {.timeout = 0s}); }, {"inbox.max"}));
  Send(128, 99, {.request_id = "b", .timeout = kPatient});
  EXPECT_TRUE(Receives(128, 99, {.request_id = "b"}));
}

// Any of the later ones, had it passed, could have taken what the first still needed.
TEST_P(Conformance, RequestsCanBeReadInTheOrderSentWhateverTheirSizes) {
  receiver_config.inbox_max = 8 * kMiB;
  const std::vector<std::uint64_t> sizes = {8 * kMiB, 9 * kMiB, 300 * kKiB, 2 * kMiB,  128,
                                            5 * kMiB, kMiB,     20 * kKiB,  10 * kMiB, 400 * kKiB};
  for (std::size_t i = 0; i < 3 * sizes.size(); ++i)
    Send(sizes[i % sizes.size()], i, Later(std::to_string(i).c_str()));
  for (std::size_t i = 0; i < 3 * sizes.size(); ++i)
    ASSERT_TRUE(Receives(sizes[i % sizes.size()], i, {.request_id = std::to_string(i)}));
  EXPECT_TRUE(AllSlotsReturn());
}

TEST_P(Conformance, AGapKeepsItsPlaceInItsRequestWhileOthersPass) {
  receiver_config.inbox_max = kMiB;
  Send(kMiB, 1, {.request_id = "full"}).Wait(kPatient);
  Send(kMiB, 2, Later("a"));
  const Delivery lost = Send(kMiB, 3, {.request_id = "b", .timeout = 50ms, .blocking = false});
  const Delivery after = Send(128, 4, Later("b"));
  EXPECT_TRUE(Raises<Timeout>([&] { lost.Wait(kPatient); }, {"inbox.max"}));
  after.Wait(kPatient);

  EXPECT_TRUE(Raises<Expired>([&] { Recv({.request_id = "b"}); }, {"its send failed"}));
  EXPECT_TRUE(Receives(128, 4, {.request_id = "b"}));
  EXPECT_TRUE(Receives(kMiB, 1));
  EXPECT_TRUE(Receives(kMiB, 2));
}

}  // namespace
}  // namespace tensorferry::testing
