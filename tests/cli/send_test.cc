#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "cli/program.h"
#include "formats/safetensors.h"
#include "io/fd.h"

namespace tensorferry::testing {
namespace {

class Send : public ProgramTest {
 protected:
  Send() { Write("blob.safetensors", blob_); }

  // Sends a large file and a small one, which must arrive whole. Returns what the receiver printed.
  std::string RoundTrip(Strings receiver_flags, const std::string& to = {}) {
    Write("hidden.npy", Npy("<f4", "(2,)", "abcdefgh"));
    receiver_flags.insert(receiver_flags.end(), {"--count", "2"});
    const Running receiver = StartReceiver(receiver_flags);
    const std::string address = to.empty() ? receiver->AwaitLine("listening at ") : to;
    EXPECT_TRUE(Contains(
        Output(0, {"send", address, "blob.safetensors", "hidden.npy", "--name", "prefill"}),
        "hidden.npy: 1 tensor, 8 B delivered"));
    EXPECT_TRUE(receiver->Exits(0));
    EXPECT_TRUE(Received(1) == blob_);
    const std::string second = Received(2);
    EXPECT_EQ(Summary(formats::ParseSafetensors(formats::BytesOf(second))),
              Strings{"hidden float32[2] abcdefgh"});
    return receiver->out();
  }

  // Starts a send to a receiver that is not there, and returns once its bar shows it waiting.
  Running StartWaitingSend() {
    terminal_ = io::Fd::Open([] { return ::posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK); });
    std::array<char, 64> name{};
    EXPECT_TRUE(terminal_ && ::unlockpt(terminal_.get()) == 0 &&
                ::ptsname_r(terminal_.get(), name.data(), name.size()) == 0);
    launch_.terminal = name.data();
    launch_.variables["TERM"] = "xterm";
    Running sender = Start({"send", "decode", "blob.safetensors"});
    launch_.terminal.clear();
    EXPECT_TRUE(Shows("0% 0 B of 3 MiB  waiting for 'decode'"));
    return sender;
  }

  ::testing::AssertionResult Shows(std::string_view text) {
    Eventually([&] {
      std::array<char, 4096> buffer{};
      const ssize_t size = ::read(terminal_.get(), buffer.data(), buffer.size());
      if (size > 0) screen_.append(buffer.data(), static_cast<std::size_t>(size));
      return screen_.find(text) != std::string::npos;
    });
    return Contains(screen_, text);
  }

  std::string blob_ = Blob(3 * kMiB);
  io::Fd terminal_;
  std::string screen_;
};

TEST_F(Send, ByName) {
  EXPECT_TRUE(Contains(RoundTrip({}, "decode"),
                       "out/000001.safetensors: 1 tensor, 3 MiB from 'prefill' via shm\n"));
}

TEST_F(Send, ByLocalAddressPastTheCap) {
  launch_.variables["TENSORFERRY_ARENA_MAX"] = "2MiB";
  EXPECT_TRUE(Contains(RoundTrip({}), "3 MiB from 'prefill' via file"));
}

TEST_F(Send, OverTcpToAnotherNode) {
  EXPECT_TRUE(Contains(RoundTrip({"--listen", "tcp://127.0.0.1:0", "--run-dir", PathOf("node")}),
                       "3 MiB from 'prefill' via inline"));
}

TEST_F(Send, OverIpv6) {
  EXPECT_TRUE(Contains(RoundTrip({"--listen", "tcp://[::1]:0", "--paths", "inline"}),
                       "listening at tcp://[::1]:"));
}

TEST_F(Send, ABadFileIsNamedAndNothingIsSent) {
  const Running receiver = StartReceiver();
  Write("cut.safetensors", blob_.substr(0, kMiB));
  Write("empty.npy", "");
  Write("\x1b[2J.npy", Npy("|O", "(1,)", ""));
  ASSERT_EQ(::mkfifo(PathOf("pipe").c_str(), 0600), 0);
  const std::map<std::string, std::string> causes = {
      {"cut.safetensors", "'cut.safetensors': it is cut short: tensor 'blob' takes 3145728 bytes"},
      {"empty.npy", "it is empty"},
      {"\x1b[2J.npy", "'\\x1b[2J.npy': its dtype '|O'"},
      {"absent.npy", "ENOENT"},
      {"out", "a directory"},
      {"pipe", "not a regular file"}};
  for (const auto& [name, cause] : causes) {
    EXPECT_TRUE(Contains(Output(1, {"send", "decode", "blob.safetensors", name}), cause));
  }
  receiver->Signal(SIGTERM);
  EXPECT_TRUE(receiver->Exits(0));
  EXPECT_EQ(ListDirectory(PathOf("out")), Strings());
}

TEST_F(Send, GivesUpOnAReceiverThatNeverComes) {
  const std::string output =
      Output(1, {"send", "nobody", "blob.safetensors", "--send-timeout", "100ms"});
  EXPECT_TRUE(Contains(output, "cannot send 'blob.safetensors'"));
  EXPECT_TRUE(Contains(output, "nobody"));
  EXPECT_FALSE(Contains(output, "\x1b")) << "a bar belongs on a terminal only";
}

TEST_F(Send, WaitsForAReceiverThatStartsLate) {
  const Running sender = StartWaitingSend();
  EXPECT_TRUE(StartReceiver({"--count", "1"})->Exits(0));
  EXPECT_TRUE(sender->Exits(0));
  EXPECT_TRUE(Received(1) == blob_);
}

TEST_F(Send, StopsOnASignal) {
  const Running sender = StartWaitingSend();
  sender->Signal(SIGINT);
  EXPECT_TRUE(sender->Exits(128 + SIGINT));
  EXPECT_TRUE(Shows("'blob.safetensors' is not known to have been delivered"));
}

TEST_F(Send, AFileCutWhileInUseIsAnErrorAndNoBusError) {
  const Running sender = StartWaitingSend();
  std::filesystem::resize_file(PathOf("blob.safetensors"), kMiB);
  const Running receiver = StartReceiver();
  EXPECT_TRUE(sender->Exits(1));
  EXPECT_TRUE(Shows("cut short while in use"));
  EXPECT_EQ(ListDirectory(PathOf("out")), Strings());
}

TEST_F(Send, AFileRewrittenWhileInUseIsAnError) {
  const Running sender = StartWaitingSend();
  Write("blob.safetensors", Blob(4 * kMiB));
  const Running receiver = StartReceiver();
  EXPECT_TRUE(sender->Exits(1));
  EXPECT_TRUE(Shows("changed while in use"));
}

}  // namespace
}  // namespace tensorferry::testing
