#include "transport/address.h"

#include <gtest/gtest.h>

#include "support/errors.h"

namespace tensorferry::transport {
namespace {

using testing::Raises;

TEST(Address, ReadsBackWhatItWrites) {
  for (const std::string& text :
       {std::string("local://g/a/b"), std::string("tcp://host.example:1"),
        std::string("tcp://[::1]:65535"), "tcp://10.0.0.1:7?key=" + std::string(64, 'a')}) {
    EXPECT_EQ(Address::Parse(text, "own").ToString(), text);
  }
  EXPECT_EQ(Address::Parse("decode", "own").ToString(), "local://own/decode");
  EXPECT_EQ(Address::Parse("tcp://[::1]:7", "own").host, "::1");
}

TEST(Address, SaysWhatIsWrong) {
  const auto refuses = [](const char* text, std::string_view why) {
    return Raises<InvalidArgument>([&] { Address::Parse(text, "own"); }, {why});
  };
  EXPECT_TRUE(refuses("tcp://host", "needs the port"));
  EXPECT_TRUE(refuses("tcp://host:0", "needs the port"));
  EXPECT_TRUE(refuses("tcp://host:65536", "up to 65535"));
  EXPECT_TRUE(refuses("tcp://[::1:7", "']' is missing"));
  EXPECT_TRUE(refuses("tcp://*:7", "for listening"));
  EXPECT_TRUE(refuses("tcp://host:7?key=abc", "64 lower-case"));
  EXPECT_TRUE(refuses("local://group", "GROUP/NAME"));
}

TEST(Address, ANameNeverBecomesPartOfAPath) {
  EXPECT_EQ(NameStem("g", "../../etc").find_first_of("./"), std::string::npos);
  EXPECT_NE(NameStem("ab", "c"), NameStem("a", "bc"));
}

}  // namespace
}  // namespace tensorferry::transport
