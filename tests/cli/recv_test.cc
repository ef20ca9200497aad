#include <sysexits.h>

#include <csignal>
#include <filesystem>

#include "cli/program.h"
#include "formats/safetensors.h"
#include "tensorferry/endpoint.h"

namespace tensorferry::testing {
namespace {

class Recv : public ProgramTest {
 protected:
  Recv() { Write("blob.safetensors", blob_); }

  void SendBlob() const { Output(0, {"send", "decode", "blob.safetensors"}); }

  std::string blob_ = Blob(kMiB);
};

TEST_F(Recv, NumbersGoOnAndNothingIsOverwritten) {
  std::filesystem::create_directory(PathOf("out"));
  Write("out/000007.safetensors", "from an earlier run");
  const Running receiver = StartReceiver({"--count", "1"});
  Write("out/000008.safetensors", "from another process");
  SendBlob();
  EXPECT_TRUE(receiver->Exits(0));
  EXPECT_EQ(Received(7), "from an earlier run");
  EXPECT_EQ(Received(8), "from another process");
  EXPECT_TRUE(Received(9) == blob_);
  EXPECT_EQ(ListDirectory(PathOf("out")).size(), 3);
}

TEST_F(Recv, KeepsWhatSafetensorsCannotHoldAndEscapesIt) {
  const Running receiver = StartReceiver({"--count", "1"});
  const formats::Contents sent{{{"\x1b[2J\xff", blob_.data(), kComplex128, {3}}}, "\xfe\x01"};
  Endpoint("prefill", node_.config())
      .Send("decode", sent.tensors, {.request_id = "r\n1", .key = "\x1b[0m", .meta = sent.meta})
      .Wait();
  ASSERT_TRUE(receiver->Exits(0));
  EXPECT_TRUE(Contains(receiver->out(), R"(request 'r\x0a1', key '\x1b[0m')"));
  EXPECT_TRUE(Contains(receiver->err(), "stored as U8"));
  EXPECT_FALSE(Contains(receiver->out() + receiver->err(), "\x1b"));

  const std::string file = Received(1);
  const formats::Contents got = formats::ParseSafetensors(formats::BytesOf(file));
  EXPECT_EQ(Summary(got), Summary(sent));
  EXPECT_EQ(got.meta, sent.meta);
}

TEST_F(Recv, ASignalStillWritesWhatWasDelivered) {
  const Running receiver = StartReceiver();
  Endpoint sender("prefill", node_.config());
  // Sending outpaces writing, so most of these are still in the inbox at the signal.
  for (int i = 0; i < 300; ++i) sender.Send("decode", {{"x", blob_.data(), kUInt8, {20'000}}});
  sender.Flush();
  receiver->Signal(SIGTERM);
  receiver->Signal(SIGTERM);  // As `timeout` does.
  EXPECT_TRUE(receiver->Exits(0));
  EXPECT_EQ(ListDirectory(PathOf("out")).size(), 300);
}

TEST_F(Recv, TellsTheSenderOfMessagesPastTheCount) {
  const Running receiver = StartReceiver({"--count", "1"});
  Endpoint sender("prefill", node_.config());
  ASSERT_FALSE(sender.TryGet("decode", "none", {.timeout = Duration::max()}));
  ASSERT_TRUE(Eventually([&] { return sender.stats().at("peer_up") == 1; }));
  receiver->Signal(SIGSTOP);
  std::vector<Delivery> deliveries;
  for (const char* key : {"0", "1", "2"})
    deliveries.push_back(sender.Send("decode", {}, {.key = key}));
  receiver->Signal(SIGCONT);
  ASSERT_TRUE(receiver->Exits(0));
  ASSERT_TRUE(Eventually([&] { return sender.peers().empty(); }));
  deliveries[0].Wait();
  EXPECT_THROW(deliveries[1].Wait(), PeerLost);
  EXPECT_THROW(deliveries[2].Wait(), PeerLost);
}

TEST_F(Recv, ASignalBeforeTheCountIsAFailure) {
  const Running receiver = StartReceiver({"--count", "2"});
  SendBlob();
  receiver->Signal(SIGINT);
  EXPECT_TRUE(receiver->Exits(128 + SIGINT));
  EXPECT_TRUE(Received(1) == blob_);
}

TEST_F(Recv, ReportsAGapCarriesOnAndFailsAtTheEnd) {
  const Running receiver = StartReceiver();
  Endpoint sender("prefill", node_.config());
  ASSERT_TRUE(Eventually([&] {
    for (int i = 0; i < 20; ++i) sender.Send("decode", {}, {.ttl = Duration(1)});
    return receiver->err().find("tensorferry: expired: ") != std::string::npos;
  }));
  SendBlob();
  receiver->Signal(SIGTERM);
  EXPECT_TRUE(receiver->Exits(1));
  EXPECT_TRUE(Contains(receiver->out(), "1 tensor, 1 MiB"));
}

TEST_F(Recv, AFullDiskIsAnErrorAndLeavesNoPartOfAFile) {
  REQUIRE_PRIVILEGE(CanMount(), "mount a tmpfs");
  TempDir small;
  small.MountTmpfs(256 * kKiB);
  const Running receiver = StartReceiver({"--out", small.path()});
  const Running sender = Start({"send", "decode", "blob.safetensors"});
  EXPECT_TRUE(receiver->Exits(1));
  EXPECT_TRUE(Contains(receiver->err(), "000001.safetensors': ENOSPC"));
  EXPECT_TRUE(Contains(receiver->err(), "did not write 1 message of 1 MiB"));
  EXPECT_EQ(ListDirectory(small.path()), Strings());
}

TEST_F(Recv, RefusesToStartWithNowhereToWrite) {
  EXPECT_TRUE(Contains(Output(1, {"recv", "decode", "--out", "blob.safetensors"}),
                       "cannot make the directory 'blob.safetensors'"));
}

TEST_F(Recv, ANameInUseExitsWith78) {
  const Running first = StartReceiver();
  EXPECT_TRUE(Contains(Output(EX_CONFIG, {"recv", "decode", "--out", "out"}), "decode"));
}

TEST_F(Recv, OnlyTheDefaultMetricsPortGivesWay) {
  launch_.variables.erase("TENSORFERRY_METRICS_LISTEN");
  const Running first = StartReceiver();
  const Running second = StartReceiver({"--group", "other"});
  const int port = std::stoi(first->AwaitLine("metrics at http://127.0.0.1:"));
  EXPECT_GE(port, 9464);
  EXPECT_NE(std::stoi(second->AwaitLine("metrics at http://127.0.0.1:")), port);
  EXPECT_TRUE(Contains(Output(EX_CONFIG, {"recv", "third", "--out", "out", "--metrics-listen",
                                          fmt::format("127.0.0.1:{}", port)}),
                       "metrics.listen"));
}

TEST_F(Recv, PromtoolAcceptsALiveScrape) {
  const Running receiver = StartReceiver();
  Endpoint sender("prefill", node_.config());
  sender.Send("decode", {{"x", blob_.data(), kUInt8, {kMiB}}}).Wait();
  receiver->AwaitLine("out/000001");

  Program curl({{"curl", "-fsS", "--noproxy", "*", receiver->AwaitLine("metrics at ")}});
  ASSERT_TRUE(curl.Exits(0));
  EXPECT_TRUE(Contains(curl.out(), "tensorferry_received_bytes_total{"));
  Write("scrape", curl.out());
  EXPECT_TRUE(
      Program({.arguments = {"promtool", "check", "metrics"}, .input = PathOf("scrape")}).Exits(0));
}

}  // namespace
}  // namespace tensorferry::testing
