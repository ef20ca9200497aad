// Several devices, and devices that fail. With the provider `tcp`, a network interface is a device.

#include <sched.h>

#include <cstdlib>
#include <filesystem>

#include "channel/rdma/devices.h"
#include "faults/fixture.h"
#include "support/warnings.h"

namespace tensorferry::testing {
namespace {

bool Shell(const std::string& script) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe,bugprone-command-processor)
  return std::system(("PATH=$PATH:/usr/sbin; set -e; " + script).c_str()) == 0;
}

// Two rails in a network namespace of its own, and a counter of the bytes that leave by each.
class Rails : public Faults {
 protected:
  void SetUp() override {
    if (::unshare(CLONE_NEWNET) != 0) GTEST_SKIP() << "it needs a network namespace";
    ASSERT_TRUE(Shell(R"(
      ip link set lo up
      ip link add rail0 type veth peer name rail1
      for i in 0 1; do ip address add 10.8.$i.1/24 dev rail$i; ip link set rail$i up; done
      nft 'add table ip t; add chain ip t out { type filter hook output priority 0; }')"));
    Use(Path::kInline);
    SetPeerTimeout(3s);
    for (Config* config : {&sending, &receiving}) {
      config->paths.push_back(Path::kRdma);
      config->rdma_provider = "tcp";
      config->rdma_devices = {"rail0", "rail1"};
    }
  }

  static void CountFromNow() {
    Mend();
    ASSERT_TRUE(Shell(R"(
      for i in 0 1; do nft add rule ip t out ip saddr 10.8.$i.1 quota over 4 mbytes counter; done)"));
  }
  static bool HasCarriedMuch(int rail) {
    return Shell("nft list chain ip t out | grep 'saddr 10.8." + std::to_string(rail) +
                 "' | grep -qv 'packets 0 '");
  }
  static void Cut(const std::string& addresses) {
    ASSERT_TRUE(Shell("nft insert rule ip t out ip saddr " + addresses + " drop"));
  }
  static void Mend() { ASSERT_TRUE(Shell("nft flush chain ip t out")); }
};

TEST_F(Rails, ALargeReadIsSpreadOverBothAndOutlivesOne) {
  Worker reader("reader", receiving);
  Worker owner("owner", sending);
  const Batch batch{.size = 32 * kMiB};
  // A rail that is slow to connect, or to get a core, leaves its share to the other.
  EXPECT_TRUE(Eventually([&] {
    CountFromNow();
    owner.Deliver(reader.address(), batch);
    EXPECT_EQ(reader.Receive(batch), Path::kRdma);
    return HasCarriedMuch(0) && HasCarriedMuch(1);
  }));

  Cut("10.8.0.1");
  EXPECT_TRUE(Eventually([&] {
    owner.Deliver(reader.address(), batch);
    EXPECT_EQ(reader.Receive(batch), Path::kRdma);
    return reader.Logged({"'rail0' does not work"}) == 1;
  }));
}

TEST_F(Rails, TcpFinishesAReadThatFailsAndServesUntilRdmaWorksAgain) {
  Worker reader("reader", receiving);
  Worker owner("owner", sending);
  const Batch batch{.size = 8 * kMiB};
  const auto carry = [&] {
    owner.Deliver(reader.address(), batch);
    return reader.Receive(batch);
  };
  EXPECT_EQ(carry(), Path::kRdma);
  Cut("10.8.0.0/16");
  EXPECT_EQ(carry(), Path::kInline);
  EXPECT_EQ(reader.Stat("path_fallbacks_total", "rdma_failed"), 1);
  EXPECT_EQ(carry(), Path::kInline);
  EXPECT_EQ(reader.Stat("path_fallbacks_total", "rdma_down"), 1);
  EXPECT_EQ(reader.Stat("channel_received_bytes_total", "tcp"), 2 * batch.size);
  reader.Run(
      [](Self& self) { EXPECT_TRUE(Mentions(self->peers().at(0).reason, {"RDMA from 'owner'"})); });
  Mend();
  EXPECT_TRUE(Eventually([&] { return carry() == Path::kRdma; }));
}

TEST_F(Rails, GetsThatGiveUpEarlyStillFindThatRdmaIsDown) {
  sending.listen = kAnyPort;
  Worker reader("reader", receiving);
  Worker owner("owner", sending);
  owner.Run([](Self& self) {
    self->Put({PatternTensor(kMiB, 1)}, {.key = "k", .readers = std::nullopt});
  });
  Cut("10.8.0.0/16");
  reader.Run([from = owner.address()](Self& self) {
    EXPECT_TRUE(Eventually([&] {
      try {
        return self->Get(from.str(), "k", {.timeout = 300ms}).path() == Path::kInline;
      } catch (const Timeout&) {
        return false;
      }
    }));
  });
}

std::string NearestTo(const channel::rdma::Location& user) {
  const std::filesystem::path root = "/sys/devices";
  std::string names;
  for (const auto& device : channel::rdma::Nearest(
           {{"verbs", "a", {root / "pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:00.0", 0}},
            {"verbs", "b", {root / "pci0000:10/0000:10:02.0/0000:13:00.0/0000:14:00.0", 0}},
            {"verbs", "c", {root / "pci0000:80/0000:80:01.0/0000:81:00.0", 1}},
            {"verbs", "d", {}}},
           user)) {
    names += device.name;
  }
  return names;
}

TEST(NearestDevices, ShareASwitchOrARootOrANumaNode) {
  EXPECT_EQ(NearestTo({"/sys/devices/pci0000:10/0000:10:02.0/0000:13:00.0/0000:15:00.0", 0}), "b");
  EXPECT_EQ(NearestTo({"/sys/devices/pci0000:10/0000:10:03.0/0000:16:00.0", 0}), "ab");
  EXPECT_EQ(NearestTo({"/sys/devices/pci0000:90/0000:90:01.0", 1}), "c");
  EXPECT_EQ(NearestTo({{}, 0}), "ab");
  EXPECT_EQ(NearestTo({}), "abcd");
}

}  // namespace
}  // namespace tensorferry::testing
