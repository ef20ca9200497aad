#include "formats/safetensors.h"

#include "cli/fixtures.h"
#include "formats/safetensors_header.h"

namespace tensorferry::testing {
namespace {

using formats::Contents;

Contents Parse(const std::string& file) {
  return formats::ParseSafetensors(formats::BytesOf(file));
}

std::string Join(const formats::EncodedFile& file) {
  std::string bytes;
  for (const formats::Bytes part : file.parts) bytes += formats::TextOf(part);
  return bytes;
}

std::string Entry(std::string_view name, std::string_view dtype, std::string_view shape,
                  std::size_t begin, std::size_t end) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name, dtype,
                     shape, begin, end);
}

std::string OneTensor(std::string_view dtype, std::string_view shape, std::size_t size) {
  return Safetensors("{" + Entry("a", dtype, shape, 0, size) + "}", Noise(size));
}

// Checks that `contents` come back from their file, and returns its header.
std::string RoundTrip(const Contents& contents,
                      std::uint64_t max_header = formats::kMaxSafetensorsHeader) {
  const formats::EncodedFile encoded = formats::EncodeSafetensors(contents, max_header);
  const std::string file = Join(encoded);
  const Contents back = Parse(file);
  EXPECT_EQ(Summary(back), Summary(contents));
  EXPECT_EQ(back.meta, contents.meta);
  return file.substr(8, encoded.parts.front().size() - 8);
}

TEST(Safetensors, EveryDtypeIsReadAndWrittenBackAsItWas) {
  struct Type {
    std::string code;
    std::string name;
    std::size_t bits;
  };
  const std::vector<Type> types = {{"BOOL", "bool", 8},
                                   {"U8", "uint8", 8},
                                   {"I8", "int8", 8},
                                   {"U16", "uint16", 16},
                                   {"I16", "int16", 16},
                                   {"U32", "uint32", 32},
                                   {"I32", "int32", 32},
                                   {"U64", "uint64", 64},
                                   {"I64", "int64", 64},
                                   {"F16", "float16", 16},
                                   {"BF16", "bfloat16", 16},
                                   {"F32", "float32", 32},
                                   {"F64", "float64", 64},
                                   {"C64", "complex64", 64},
                                   {"F8_E4M3", "float8_e4m3fn", 8},
                                   {"F8_E5M2", "float8_e5m2", 8},
                                   {"F8_E8M0", "float8_e8m0fnu", 8},
                                   {"F8_E4M3FNUZ", "float8_e4m3fnuz", 8},
                                   {"F8_E5M2FNUZ", "float8_e5m2fnuz", 8},
                                   {"F6_E2M3", "float6_e2m3fn", 6},
                                   {"F6_E3M2", "float6_e3m2fn", 6},
                                   {"F4", "float4_e2m1fn", 4}};
  for (const Type& type : types) {
    const std::size_t size = 24 * type.bits / 8;
    const std::string file = OneTensor(type.code, "8,3", size);
    EXPECT_EQ(Summary(Parse(file)), Strings{"a " + type.name + "[8,3] " + Noise(size)});
    EXPECT_EQ(Join(formats::EncodeSafetensors(Parse(file))), file);
  }
}

TEST(Safetensors, Float4IsCountedInPairsAsTorchDoes) {
  const std::string file = OneTensor("F4", "3,4", 6);
  EXPECT_EQ(Summary(Parse(file)), Strings{"a float4_e2m1fn_x2[3,2] " + Noise(6)});
  EXPECT_EQ(Join(formats::EncodeSafetensors(Parse(file))), file);
}

TEST(Safetensors, MetadataScalarsAndEmptyTensorsComeBackByteForByte) {
  const std::string metadata = R"({"format":"pt","a":"é\n\"q\""})";
  const std::string file =
      Safetensors(R"({"__metadata__":)" + metadata + "," + Entry("none", "F32", "0,5", 0, 0) + "," +
                      Entry("scalar", "I16", "", 0, 2) + "}",
                  "ab");
  EXPECT_EQ(Parse(file).meta, metadata);
  EXPECT_EQ(Summary(Parse(file)), (Strings{"none float32[0,5] ", "scalar int16[] ab"}));
  EXPECT_EQ(Join(formats::EncodeSafetensors(Parse(file))), file);
  EXPECT_EQ(Join(formats::EncodeSafetensors({})), Safetensors("{}"));
}

TEST(Safetensors, ReadsUnalignedDataInAnyOrderAndWritesItAligned) {
  const std::string file = Safetensors(
      " {" + Entry("c", "U8", "1", 5, 6) + "," + Entry("b", "F32", "1", 1, 5) +
          R"(,"__metadata__":null,"a":{"x":[{"shape":1}],"data_offsets":[0,1],"shape":[],)"
          R"("dtype":"U8"}})",
      "abbbbc");
  EXPECT_EQ(Summary(Parse(file)), (Strings{"c uint8[1] c", "b float32[1] bbbb", "a uint8[] a"}));
  EXPECT_TRUE(Contains(RoundTrip(Parse(file)), Entry("b", "F32", "1", 0, 4)));
}

TEST(Safetensors, NamesWhatIsMalformed) {
  const std::string a = Entry("a", "U8", "2", 0, 2);
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"this is some text file", "not a .safetensors file"},
      {"version https://git-lfs.github.com/spec/v1", "git lfs pull"},
      {Safetensors("{\"a\":"), "not valid JSON"},
      {Safetensors("{\"\xff\":{}}"), "not valid JSON in UTF-8"},
      {Safetensors(std::string(100'000, '[')), "its header is a list"},
      {Safetensors(R"({"a":1})"), "'a' is a number"},
      {Safetensors(R"({"__metadata__":{"k":1}})"), "must be a string"},
      {Safetensors(R"({"a":{"dtype":"U8","shape":[]}})"), "has no 'data_offsets'"},
      {Safetensors(R"({"a":{"data_offsets":[0]}})"), "other than two numbers"},
      {Safetensors("{" + a + "," + a + "}", "ab"), "'a' twice"},
      {Safetensors("{" + a + "," + Entry("b", "U8", "2", 1, 3) + "}", "abc"), "'b' overlaps"},
      {Safetensors("{" + Entry("b", "U8", "2", 1, 3) + "}", "abc"), "follows a gap"},
      {Safetensors("{" + a + "}", "abc"), "1 bytes follow"},
      {Safetensors("{" + Entry("b", "U8", "999999999999", 0, 999999999999) + "}"), "cut short"},
      {OneTensor("F128", "1", 16), "unknown dtype 'F128'"},
      {OneTensor("F32", "2", 4), "takes 8 bytes"},
      {OneTensor("F4", "3", 2), "within a byte"},
      {OneTensor("U8", "-1", 0), "negative"},
      {OneTensor("U8", "1.5", 0), "the number '1.5'"},
      {OneTensor("U8", "4294967296,4294967296", 0), "overflows"},
      {OneTensor("U8", "18446744073709551615", 0), "overflows"},
      {Safetensors(R"({"__metadata__":{"tensorferry.type.a":"2,32,1,9"},)" + a + "}", "ab"),
       "does not fit"},
      {Safetensors(R"({"__metadata__":{"tensorferry.meta_hex":"zz"}})"), "in place of a number"},
      {Safetensors(R"({"__metadata__":{"tensorferry.metadata":"tensor"}})"), "last tensor"}};
  for (const auto& [file, cause] : cases) EXPECT_TRUE(Refuses(file, "x.safetensors", cause));
}

TEST(Safetensors, RefusesMoreTensorsThanAMessageHolds) {
  std::string header = "{";
  for (int i = 0; i < 66'000; ++i) header += Entry(std::to_string(i), "U8", "0", 0, 0) + ",";
  header.back() = '}';
  EXPECT_TRUE(Refuses(Safetensors(header), "x.safetensors", "65536 tensors"));
}

TEST(Safetensors, RefusesEveryCut) {
  const std::string file = OneTensor("F32", "2,3", 24);
  for (std::size_t size = 1; size < file.size(); ++size) {
    EXPECT_TRUE(Refuses(file.substr(0, size), "x.safetensors", "cut short")) << size;
  }
}

TEST(Safetensors, KeepsAnyMeta) {
  EXPECT_TRUE(Contains(RoundTrip({.meta = "step 7"}), R"("tensorferry.meta":"step 7")"));
  EXPECT_TRUE(Contains(RoundTrip({.meta = {"\xff\0\x01", 3}}), R"(meta_hex":"ff0001")"));
  EXPECT_TRUE(Contains(RoundTrip({.meta = R"({"format": "pt"})"}), R"({"format":"pt",)"));
  for (const char* meta : {"{}", "[1]", R"({"n":1})", R"({"a":"1","a":"2"})",
                           R"({"tensorferry.meta":"x"})", R"({"a":"1"} and more)"}) {
    EXPECT_TRUE(Contains(RoundTrip({.meta = meta}), "tensorferry.meta"));
  }
}

TEST(Safetensors, KeepsMetadataThatWasAddedBesideARecord) {
  const std::string metadata = R"({"tensorferry.meta":"step 7","added":"later"})";
  EXPECT_EQ(Parse(Safetensors(R"({"__metadata__":)" + metadata + "}")).meta, metadata);
}

Contents Awkward() {
  static const std::string data = Noise(64);
  return {.tensors = {{"\xff", data.data(), kInt8, {1}},
                      {"\\xff", data.data(), kInt8, {2}},
                      {"__metadata__", data.data(), kComplex128, {2}},
                      {"", data.data(), {200, 3, 1}, {5}},
                      {"pair", data.data(), kFloat4E2M1FNx2, {}},
                      {"singles", data.data(), {17, 4, 1}, {4}},
                      {"deep", data.data(), kComplex128, std::vector<std::int64_t>(32, 1)}},
          .meta = std::string(1000, '\xfe')};
}

TEST(Safetensors, KeepsNamesAndDtypesThatTheFormatLacksAndSaysSo) {
  const std::string header = RoundTrip(Awkward());
  EXPECT_TRUE(formats::IsUtf8(header));
  EXPECT_TRUE(Contains(header, R"("__metadata___":{"dtype":"U8","shape":[2,16])"));
  EXPECT_TRUE(Contains(header, R"("tensorferry.type.__metadata___":"5,128,1,2")"));
  EXPECT_TRUE(Contains(header, R"("tensorferry.name_hex.\\xff_":"ff")"));
  EXPECT_EQ(formats::EncodeSafetensors(Awkward()).notes.size(), 7);
}

TEST(Safetensors, MovesWhatOverflowsTheHeaderIntoATensor) {
  EXPECT_LE(RoundTrip(Awkward(), 1000).size(), 1000);
}

}  // namespace
}  // namespace tensorferry::testing
