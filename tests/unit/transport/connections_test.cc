#include "transport/zmq/connections.h"

#include <gtest/gtest.h>

namespace tensorferry::transport {
namespace {

Connection Named(const std::string& route) { return {nullptr, route}; }

std::string NewestTo(const Connections& connections, protocol::PeerId peer, bool bulk = false) {
  const Connection* newest = connections.Newest(peer, bulk);
  return newest != nullptr ? newest->route : "none";
}

TEST(Connections, TheNewestOfEachKindIsUsedUntilItGoes) {
  Connections connections;
  connections.Bind(Named("old"), 1, false);
  connections.Bind(Named("new"), 1, false);
  connections.Bind(Named("bulk"), 1, true);
  EXPECT_EQ(NewestTo(connections, 1), "new");
  EXPECT_EQ(NewestTo(connections, 1, true), "bulk");
  EXPECT_EQ(connections.Unbind(Named("new")), 1U);
  EXPECT_EQ(NewestTo(connections, 1), "old");
  connections.UnbindPeer(1);
  EXPECT_EQ(NewestTo(connections, 1), "none");
  EXPECT_EQ(connections.PeerAt(Named("bulk")), 0U);
}

TEST(Connections, AMutedOneIsStillReadButNotWritten) {
  Connections connections;
  connections.Bind(Named("a"), 1, false);
  connections.Mute(Named("a"));
  EXPECT_EQ(NewestTo(connections, 1), "none");
  EXPECT_EQ(connections.PeerAt(Named("a")), 1U);
}

TEST(Connections, AHelloOfARestartedPeerTakesTheConnectionOver) {
  Connections connections;
  connections.Bind(Named("a"), 1, false);
  connections.Bind(Named("a"), 2, false);
  EXPECT_EQ(NewestTo(connections, 1), "none");
  EXPECT_EQ(connections.PeerAt(Named("a")), 2U);
}

TEST(Connections, APeerThatKeepsDiallingLosesItsOldest) {
  Connections connections;
  for (int i = 0; i < 100; ++i) connections.Bind(Named(std::to_string(i)), 1, false);
  EXPECT_EQ(connections.PeerAt(Named("0")), 0U);
  EXPECT_EQ(NewestTo(connections, 1), "99");
}

}  // namespace
}  // namespace tensorferry::transport
