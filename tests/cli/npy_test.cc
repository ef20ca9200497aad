#include "cli/fixtures.h"
#include "formats/detect.h"

namespace tensorferry::testing {
namespace {

std::string Read(const std::string& file) {
  return Summary(formats::ParseFile(formats::BytesOf(file), "some/dir/x.npy")).at(0);
}

TEST(Npy, ReadsEveryNumericType) {
  const std::vector<std::pair<std::string, std::string>> types = {
      {"|b1", "bool"},      {"|i1", "int8"},        {"<i2", "int16"},      {"<i4", "int32"},
      {"<i8", "int64"},     {"|u1", "uint8"},       {"<u2", "uint16"},     {"<u4", "uint32"},
      {"<u8", "uint64"},    {"<f2", "float16"},     {"<f4", "float32"},    {"<f8", "float64"},
      {"<c8", "complex64"}, {"<c16", "complex128"}, {"<f1", "float8_e5m2"}};
  for (const auto& [descr, name] : types) {
    const std::string data = Noise(6 * std::stoul(descr.substr(2)));
    EXPECT_EQ(Read(Npy(descr, "(2, 3)", data)), fmt::format("x {}[2,3] {}", name, data));
  }
}

TEST(Npy, ReadsScalarsAndEmptyArrays) {
  EXPECT_EQ(Read(Npy("<i2", "()", "ab")), "x int16[] ab");
  EXPECT_EQ(Read(Npy("<f4", "(0,)", "")), "x float32[0] ");
  EXPECT_EQ(Read(NpyWithHeader("{'descr': '>f4', 'fortran_order': True, 'shape': (3, 0, 2), }")),
            "x float32[3,0,2] ");
}

TEST(Npy, ReadsEveryVersionAndOtherWritersSpelling) {
  for (const int version : {1, 2, 3}) {
    EXPECT_EQ(Read(NpyWithHeader(R"({"shape":(1L,2L),"fortran_order":False,"descr":"u1"})", "ab",
                                 version)),
              "x uint8[1,2] ab");
  }
}

TEST(Npy, ConvertsFortranOrder) {
  EXPECT_EQ(Read(NpyWithHeader("{'descr': '|u1', 'fortran_order': True, 'shape': (2, 3, 2), }",
                               "agciekbhdjfl")),
            "x uint8[2,3,2] abcdefghijkl");
  EXPECT_EQ(
      Read(NpyWithHeader("{'descr': '>i2', 'fortran_order': True, 'shape': (2, 2), }", "bafedchg")),
      "x int16[2,2] abcdefgh");
}

TEST(Npy, ConvertsBigEndian) {
  EXPECT_EQ(Read(Npy(">f4", "(2,)", "dcbahgfe")), "x float32[2] abcdefgh");
  EXPECT_EQ(Read(Npy(">c8", "(1,)", "dcbahgfe")), "x complex64[1] abcdefgh");
}

TEST(Npy, IsKnownByItsContentsWhateverItsName) {
  const std::string file = Npy("|u1", "(1,)", "a");
  EXPECT_EQ(Summary(formats::ParseFile(formats::BytesOf(file), "layer.0.bin")),
            Strings{"layer.0 uint8[1] a"});
}

TEST(Npy, SaysWhatToDoWithArraysThatAreNoTensors) {
  EXPECT_TRUE(Refuses(Npy("|O", "(1,)", "pickle"), "x.npy", "Python objects"));
  EXPECT_TRUE(Refuses(Npy("<U1", "(1,)", "abcd"), "x.npy", "strings"));
  EXPECT_TRUE(Refuses(Npy("|S4", "(1,)", "abcd"), "x.npy", "strings"));
  EXPECT_TRUE(Refuses(Npy("<M8[s]", "(0,)", ""), "x.npy", "dates"));
  EXPECT_TRUE(Refuses(Npy("<V2", "(1,)", "ab"), "x.npy", "bfloat16"));
  EXPECT_TRUE(Refuses(Npy("<f16", "(0,)", ""), "x.npy", "long doubles"));
  EXPECT_TRUE(Refuses(NpyWithHeader("{'descr': [('a', '<f4')], }"), "x.npy", "structured"));
  EXPECT_TRUE(Refuses("PK\x03\x04 and so on", "x.npz", ".npz"));
}

TEST(Npy, NamesWhatIsMalformed) {
  EXPECT_TRUE(Refuses("1.0, 2.0, 3.0", "x.npy", "not a .npy file"));
  EXPECT_TRUE(Refuses(NpyWithHeader("{}", "", 4), "x.npy", "version is 4.0"));
  EXPECT_TRUE(Refuses(NpyWithHeader("{'descr': '<f4', 'shape': ()}"), "x.npy", "fortran_order"));
  EXPECT_TRUE(Refuses(NpyWithHeader("{'shape': (), 'shape': ()}"), "x.npy", "repeated"));
  EXPECT_TRUE(Refuses(NpyWithHeader("{'descr': '<f4"), "x.npy", "a quoted string"));
  EXPECT_TRUE(Refuses(Npy("", "()", ""), "x.npy", "unknown type"));
  EXPECT_TRUE(Refuses(Npy("<f4", "(-1,)", ""), "x.npy", "expected an extent"));
  EXPECT_TRUE(Refuses(Npy("<f4", "(4294967296, 4294967296)", ""), "x.npy", "overflows"));
  EXPECT_TRUE(Refuses(Npy(">f4", "(1000000000000,)", ""), "x.npy", "takes 4000000000000 bytes"));
  EXPECT_TRUE(Refuses(Npy("|u1", "(1,)", "abc"), "x.npy", "2 bytes follow"));

  std::string deep = "(";
  for (int i = 0; i < 33; ++i) deep += "1, ";
  EXPECT_TRUE(Refuses(Npy("|u1", deep + ")", "a"), "x.npy", "32 dimensions"));
}

TEST(Npy, RefusesEveryCut) {
  const std::string file = Npy("<f4", "(2, 3)", Noise(24));
  EXPECT_TRUE(Refuses("", "x.npy", "empty"));
  for (std::size_t size = 1; size < file.size(); ++size) {
    EXPECT_TRUE(Refuses(file.substr(0, size), "x.npy", "cut short")) << size;
  }
}

}  // namespace
}  // namespace tensorferry::testing
