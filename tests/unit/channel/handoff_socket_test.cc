#include "channel/shm/handoff_socket.h"

#include <gtest/gtest.h>
#include <sys/socket.h>

#include <array>

#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::channel {
namespace {

using Received = HandoffSocket::Received;

class HandoffSocketTest : public ::testing::Test {
 protected:
  HandoffSocketTest() {
    std::array<int, 2> pair{};
    EXPECT_EQ(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, pair.data()), 0);
    lender.emplace(io::Fd::Open([&] { return pair[0]; }), poller, [] {});
    borrower.emplace(io::Fd::Open([&] { return pair[1]; }), poller, [] {});
  }

  Received AtLender() { return lender->Receive(packet, fd); }

  io::Poller poller;
  std::optional<HandoffSocket> lender;
  std::optional<HandoffSocket> borrower;
  pb::Handoff packet;
  io::Fd fd;
};

TEST_F(HandoffSocketTest, ReleasesThatDoNotFitWaitAndAreMerged) {
  constexpr std::uint64_t kLoans = 20000;
  for (std::uint64_t id = 1; id <= kLoans; ++id) borrower->Release({id, id}, false);
  std::uint64_t released = 0;
  std::uint64_t packets = 0;
  for (; AtLender() == Received::kPacket; ++packets, borrower->Flush()) {
    ASSERT_EQ(packet.release().first(), released + 1);
    released = packet.release().last();
  }
  EXPECT_EQ(released, kLoans);
  EXPECT_LT(packets, kLoans);
}

TEST_F(HandoffSocketTest, OnlyClosingIsAHangUp) {
  borrower->Pass(pb::Handoff(), -1);
  EXPECT_EQ(AtLender(), Received::kMalformed);
  borrower->Detach();
  EXPECT_EQ(AtLender(), Received::kNothing);
  borrower->Release({1, 1}, false);
  borrower.reset();
  EXPECT_EQ(AtLender(), Received::kPacket);
  EXPECT_EQ(AtLender(), Received::kHangUp);
}

}  // namespace
}  // namespace tensorferry::channel
