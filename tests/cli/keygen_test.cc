#include <filesystem>

#include "cli/program.h"

namespace tensorferry::testing {
namespace {

using Keygen = ProgramTest;

TEST_F(Keygen, MakesKeysThatCarryAMessageOverCurve) {
  Output(0, {"keygen", "a"});
  Output(0, {"keygen", "b"});
  EXPECT_EQ(std::filesystem::status(PathOf("a.key")).permissions(),
            std::filesystem::perms::owner_read | std::filesystem::perms::owner_write);
  Write("allowed",
        "\xef\xbb\xbf# both nodes\r\n" + ReadFile(PathOf("a.pub")) + ReadFile(PathOf("b.pub")));

  const std::string header = R"({"x":{"dtype":"U8","shape":[8],"data_offsets":[0,8]}}   )";
  const std::string file =
      std::string(1, static_cast<char>(header.size())) + std::string(7, '\0') + header + "12345678";
  Write("x.safetensors", file);
  const Running receiver = StartReceiver({"--count", "1", "--listen", "tcp://127.0.0.1:0",
                                          "--curve-key", "b.key", "--curve-allow", "allowed"});
  Output(0, {"send", receiver->AwaitLine("listening at "), "x.safetensors", "--curve-key", "a.key",
             "--curve-allow", "allowed"});
  ASSERT_TRUE(receiver->Exits(0));
  EXPECT_EQ(Received(1), file);
}

TEST_F(Keygen, NeverReplacesAKeyOrLeavesHalfAPair) {
  Write("a.pub", "kept");
  EXPECT_NE(Output(1, {"keygen", "a"}).find("EEXIST"), std::string::npos);
  EXPECT_EQ(ReadFile(PathOf("a.pub")), "kept");
  EXPECT_FALSE(std::filesystem::exists(PathOf("a.key")));
}

}  // namespace
}  // namespace tensorferry::testing
