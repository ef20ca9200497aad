#include "transport/ring/ring.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <random>

#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::transport {
namespace {

class RingTest : public ::testing::Test {
 protected:
  static constexpr std::size_t kCapacity = 64;

  Ring::Header header{};
  std::array<std::byte, kCapacity> memory{};
  Ring writer{header, memory.data(), kCapacity};
  Ring reader{header, memory.data(), kCapacity};
};

TEST_F(RingTest, RecordsLargerThanItArriveWholeAndInOrder) {
  std::mt19937 random(1);
  std::vector<std::string> sent;
  std::string stream;
  for (int i = 0; i < 200; ++i) {
    wire::v1::Cancel record;
    record.set_request_id(sent.emplace_back(random() % (3 * kCapacity), static_cast<char>(i)));
    AppendRecord(record, stream);
  }
  RecordReader records;
  std::vector<std::string> received;
  for (std::string_view left = stream; !left.empty();) {
    left.remove_prefix(writer.Write(left.substr(0, 1 + random() % 100)));
    ASSERT_TRUE(records.Fill(reader));
    while (const auto bytes = records.Next()) {
      wire::v1::Cancel record;
      ASSERT_TRUE(record.ParseFromString(std::string(*bytes)));
      received.push_back(record.request_id());
    }
  }
  EXPECT_EQ(received, sent);
}

TEST_F(RingTest, AFullOneTakesNothingMoreUntilItIsRead) {
  EXPECT_EQ(writer.Write(std::string(100, 'a')), kCapacity);
  EXPECT_EQ(writer.Write("b"), 0U);
  std::string bytes;
  ASSERT_TRUE(reader.Read(bytes));
  EXPECT_EQ(bytes, std::string(kCapacity, 'a'));
  EXPECT_EQ(writer.Write("b"), 1U);
}

TEST_F(RingTest, ASleepingReaderIsWokenOnce) {
  EXPECT_FALSE(writer.TakeReaderWait());
  reader.WaitForInput(true);
  EXPECT_TRUE(writer.TakeReaderWait());
  EXPECT_FALSE(writer.TakeReaderWait());
}

TEST_F(RingTest, AnImpossibleCounterIsRefused) {
  header.written = kCapacity + 1;
  std::string bytes;
  EXPECT_FALSE(reader.Read(bytes));
}

TEST(RingPair, AFileThatItsSenderCouldShrinkIsNotMapped) {
  const io::Fd sealed = RingPair::MakeFile();
  EXPECT_NE(RingPair::Map(sealed), nullptr);
  const io::Fd unsealed = io::Fd::Open([] { return ::memfd_create("ring", MFD_ALLOW_SEALING); });
  ASSERT_EQ(::ftruncate(unsealed.get(), ::lseek(sealed.get(), 0, SEEK_END)), 0);
  EXPECT_EQ(RingPair::Map(unsealed), nullptr);
}

}  // namespace
}  // namespace tensorferry::transport
