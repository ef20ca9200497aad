// Closed by default: who may listen where, and who is let in.

#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "faults/fixture.h"
#include "faults/proxy.h"
#include "io/run_dir.h"
#include "transport/keys.h"
#include "transport/sockets.h"

namespace tensorferry::testing {
namespace {

using transport::KeyPair;

class Security : public Faults {
 protected:
  Security() { Use(Path::kInline); }

  std::string NewFile(const std::string& text) {
    std::string path = keys_.path() + '/' + std::to_string(++files_);
    std::ofstream(path) << text;
    return path;
  }

  void UseCurve(Config& config, const KeyPair& own, const KeyPair& allowed) {
    config.curve_key = NewFile("secret " + transport::ToHex(own.secret) + '\n');
    config.curve_allow =
        NewFile("# A peer.\r\npublic " + transport::ToHex(allowed.public_key) + "\r\n");
  }

  static std::string WithoutKey(const Text& address) {
    return address.str().substr(0, address.str().find('?'));
  }

  static void ExpectRefused(Worker& stranger, Worker& server, const Text& address) {
    EXPECT_TRUE(Eventually([&] {
      EXPECT_TRUE(Raises<Timeout>([&] { stranger.Send(address, {.timeout = 200ms}); }, {"curve"}));
      return server.Stat("errors_total", "corrupt") > 0;
    }));
    EXPECT_EQ(server.Stat("inbox_messages"), 0);
    EXPECT_EQ(server.Stat("peer_up"), 0);
  }

  const KeyPair server_keys = KeyPair::Generate();
  const KeyPair client_keys = KeyPair::Generate();
  const KeyPair stranger_keys = KeyPair::Generate();

 private:
  TempDir keys_;
  int files_ = 0;
};

TEST_F(Security, PeersOnEachOthersListsTalkBothWays) {
  UseCurve(receiving, server_keys, client_keys);
  UseCurve(sending, client_keys, server_keys);
  Worker receiver("receiver", receiving);
  for (const Text& address : {receiver.address(), Text(WithoutKey(receiver.address()))}) {
    Worker sender("sender", sending);
    sender.Deliver(address, {.size = 3 * kMiB});
    receiver.Run([](Self& self) { self.Send(self.Receive({.size = 3 * kMiB})[0].sender(), {}); });
    sender.Receive();
    // Given no key, a client tries each that it knows, and the wrong ones are counted.
    if (address.str() == receiver.address().str()) {
      EXPECT_EQ(receiver.Stat("errors_total"), 0);
    }
  }
}

TEST_F(Security, AFlippedByteUnderCurveIsSentAgain) {
  sending.channels = {"chunked"};
  UseCurve(receiving, server_keys, client_keys);
  UseCurve(sending, client_keys, server_keys);
  Worker receiver("receiver", receiving);
  Worker sender("sender", sending);
  Proxy proxy(receiver.address());
  proxy.FlipAt(kMiB / 2);
  sender.Deliver(proxy.address());
  receiver.Receive();
  EXPECT_EQ(proxy.faults(), 1);
}

TEST_F(Security, AKeyThatIsNotOnTheListIsRefusedAndCounted) {
  UseCurve(receiving, server_keys, client_keys);
  UseCurve(sending, stranger_keys, server_keys);
  Worker receiver("receiver", receiving);
  Worker stranger("stranger", sending);
  ExpectRefused(stranger, receiver, receiver.address());
  EXPECT_GT(receiver.Logged({transport::ToHex(stranger_keys.public_key), "curve.allow"}), 0);

  UseCurve(sending, client_keys, server_keys);
  Worker sender("sender", sending);
  ExpectToWork(sender, receiver);
}

TEST_F(Security, APlainClientIsRefusedAndCounted) {
  UseCurve(receiving, server_keys, client_keys);
  Worker receiver("receiver", receiving);
  Worker stranger("stranger", sending);
  EXPECT_TRUE(Raises<InvalidArgument>([&] { stranger.Send(receiver.address()); }, {"curve.key"}));
  ExpectRefused(stranger, receiver, WithoutKey(receiver.address()));
  EXPECT_GT(receiver.Logged({"refused", "CURVE"}), 0);
  receiver.Exit();
}

TEST_F(Security, AClientSendsNothingToAServerThatIsNotOnItsList) {
  UseCurve(sending, client_keys, server_keys);
  Worker sender("sender", sending);
  Worker plain("plain", receiving);
  ExpectRefused(sender, plain, plain.address());

  UseCurve(receiving, stranger_keys, client_keys);
  Worker impostor("impostor", receiving);
  EXPECT_TRUE(Raises<InvalidArgument>([&] { sender.Send(impostor.address()); }, {"curve.allow"}));
  ExpectRefused(sender, impostor, WithoutKey(impostor.address()));
}

TEST_F(Security, ABadKeyFileIsRefusedWithoutShowingItsContents) {
  const std::string secret = transport::ToHex(server_keys.secret);
  const auto expect_refusal = [&](std::string Config::*setting, const std::string& path,
                                  const char* complaint) {
    UseCurve(receiving, server_keys, client_keys);
    receiving.*setting = path;
    const auto start = [&] { const Worker receiver("receiver", receiving); };
    EXPECT_TRUE(Raises<ConfigError>(start, {path, complaint}));
    EXPECT_FALSE(Raises<ConfigError>(start, {secret.substr(0, 16)}));
  };
  expect_refusal(&Config::curve_key, node.spill.path() + "/missing", "ENOENT");
  expect_refusal(&Config::curve_key, node.spill.path(), "EISDIR");
  expect_refusal(&Config::curve_key, NewFile(""), "no secret key");
  expect_refusal(&Config::curve_key, NewFile("\nsecret " + secret.substr(0, 63)), "line 2");
  expect_refusal(&Config::curve_key, NewFile(secret), "line 1");
  expect_refusal(&Config::curve_key, NewFile("public " + secret), "this is a public key");
  expect_refusal(&Config::curve_key, NewFile("secret " + secret + "\nsecret " + secret), "2 keys");
  expect_refusal(&Config::curve_key, NewFile(std::string(2 * kMiB, '#')), "EFBIG");
  expect_refusal(&Config::curve_allow, NewFile("secret " + secret), "this is a secret key");
  expect_refusal(&Config::curve_allow, NewFile("# Nobody.\n"), "no public key");
  expect_refusal(&Config::curve_allow, "", "curve.allow");
}

TEST_F(Security, ListeningBeyondLoopbackNeedsCurveOrInsecure) {
  REQUIRE_PRIVILEGE(CanIsolate(), "make a network namespace");
  const Network network;
  network.Run("ip address add 192.0.2.1/24 dev lo");
  const auto start = [&] {
    const Worker one("one", receiving, {.prepare = [&] { network.Enter(); }});
  };
  for (const char* listen : {"tcp://192.0.2.1:0", "tcp://0.0.0.0:0", "tcp://*:0", "tcp://[::]:0"}) {
    SCOPED_TRACE(listen);
    receiving = node.config();
    receiving.listen = listen;
    EXPECT_TRUE(Raises<ConfigError>(start, {listen, "curve.key", "insecure"}));
    receiving.insecure = true;
    EXPECT_NO_THROW(start());
    receiving.insecure = false;
    UseCurve(receiving, server_keys, client_keys);
    EXPECT_NO_THROW(start());
  }
}

// The mode of run_dir keeps other users out. These open it up, to test what lies behind that.
class OpenRunDir : public Faults {
 protected:
  void SetUp() override {
    REQUIRE_PRIVILEGE(::geteuid() == 0, "become another user");
    ASSERT_EQ(::chmod(node.shm.path().c_str(), 0755), 0);
  }
};

TEST_F(OpenRunDir, AnotherUserOnTheHandoffSocketIsHungUpOnAndCounted) {
  Worker sender("sender", sending);
  const std::vector<std::string> files = RunDirFiles();
  const std::string& socket_file =
      *std::find_if(files.begin(), files.end(),
                    [](const std::string& file) { return file.ends_with(".handoff"); });
  Worker receiver("receiver", receiving);
  InChild([&] {
    const io::RunDir run_dir(sending);
    ASSERT_EQ(::chmod(run_dir.path().c_str(), 0755), 0);
    ASSERT_EQ(::fchmodat(run_dir.fd(), socket_file.c_str(), 0777, 0), 0);
    BecomeUser(kOtherUser);
    const io::Fd socket = transport::ConnectUnix(run_dir, socket_file);
    ASSERT_TRUE(socket);
    char byte = 0;
    EXPECT_TRUE(Eventually([&] { return ::recv(socket.get(), &byte, 1, 0) == 0; }));
  });
  EXPECT_EQ(sender.Stat("errors_total", "corrupt"), 1);
  EXPECT_EQ(sender.Logged({"another user"}), 1);
  ExpectToWork(sender, receiver);
}

TEST_F(OpenRunDir, AnEndpointOfAnotherUserDoesNotStartInIt) {
  sending.run_dir = receiving.run_dir = node.shm.path() + "/run";
  const Worker owner("owner", receiving);
  ASSERT_EQ(::chmod(sending.run_dir.c_str(), 0777), 0);
  EXPECT_TRUE(Raises<ConfigError>(
      [&] { const Worker other("other", sending, {.prepare = [] { BecomeUser(kOtherUser); }}); },
      {"belongs to user 0"}));
}

}  // namespace
}  // namespace tensorferry::testing
