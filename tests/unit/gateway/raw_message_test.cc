#include "gateway/rpc/raw_message.h"

#include <gmock/gmock.h>

#include <string>

#include "inference/inference.pb.h"
#include "support/errors.h"

namespace tensorferry::gateway {
namespace {

using inference::ModelInferRequest;
using namespace std::string_literals;

constexpr int kBulk = ModelInferRequest::kRawInputContentsFieldNumber;

RawRequest FromSlices(const std::vector<std::string>& parts) {
  const std::vector<grpc::Slice> slices(parts.begin(), parts.end());
  grpc::ByteBuffer buffer(slices.data(), slices.size());
  return {buffer, kBulk};
}

// Puts the bulk values back among the other fields.
std::string Reassemble(const RawRequest& raw) {
  ModelInferRequest request;
  raw.ParseRest(request);
  EXPECT_EQ(request.raw_input_contents_size(), 0);
  for (const ByteRanges& value : raw.bulk()) {
    std::string& bytes = *request.add_raw_input_contents();
    for (const std::string_view part : value.parts) bytes += part;
    EXPECT_EQ(bytes.size(), value.size);
  }
  return request.SerializeAsString();
}

// It has every wire type, and tags and lengths of one byte and of two.
std::string SampleBytes() {
  ModelInferRequest request;
  request.set_model_name("model");
  request.add_inputs()->add_shape(300);
  request.add_raw_input_contents(std::string(100, 'a') + std::string(100, 'b'));
  request.add_raw_input_contents("");
  request.add_raw_input_contents("xyz");
  auto& unknown = *ModelInferRequest::GetReflection()->MutableUnknownFields(&request);
  unknown.AddVarint(100, UINT64_MAX);
  unknown.AddFixed32(101, 32);
  unknown.AddFixed64(102, 64);
  return request.SerializeAsString();
}

TEST(RawRequest, ReadsTheSameWhereverTheSlicesAreCut) {
  const std::string bytes = SampleBytes();
  std::vector<std::string> single_bytes;
  for (std::size_t cut = 0; cut < bytes.size(); ++cut) {
    EXPECT_EQ(Reassemble(FromSlices({bytes.substr(0, cut), "", bytes.substr(cut)})), bytes) << cut;
    single_bytes.push_back(bytes.substr(cut, 1));
  }
  EXPECT_EQ(Reassemble(FromSlices(single_bytes)), bytes);
}

TEST(RawRequest, RefusesExactlyTheTruncationsThatProtobufRefuses) {
  const std::string bytes = SampleBytes();
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    const std::string prefix = bytes.substr(0, size);
    EXPECT_EQ(static_cast<bool>(testing::Raises<InvalidArgument>([&] { FromSlices({prefix}); })),
              !ModelInferRequest().ParseFromString(prefix))
        << size;
  }
}

TEST(RawRequest, RefusesMalformedFields) {
  const std::vector<std::string> cases = {
      "\x00\x00"s,                    // Field number 0.
      "\x0f    "s,                    // Wire type 7.
      std::string(11, '\x80'),        // A varint without an end.
      "\x3a\x81\x80\x80\x80\x10x"s};  // A bulk length of 2^32 + 1.
  for (const std::string& bytes : cases) {
    EXPECT_TRUE(testing::Raises<InvalidArgument>([&] { Reassemble(FromSlices({bytes})); },
                                                 {"not a valid protobuf message"}));
  }
}

TEST(RawRequest, AMessageWithNoSlicesIsEmpty) {
  grpc::ByteBuffer buffer;
  EXPECT_EQ(Reassemble({buffer, kBulk}), "");
}

TEST(RawRequest, DoesNotCopyTheBulkField) {
  ModelInferRequest request;
  request.add_raw_input_contents(std::string(1000, 'a'));
  const grpc::Slice slice(request.SerializeAsString());
  grpc::ByteBuffer buffer(&slice, 1);
  const RawRequest raw(buffer, kBulk);
  EXPECT_EQ(static_cast<const void*>(raw.bulk().at(0).parts.at(0).data()), slice.end() - 1000);
}

}  // namespace
}  // namespace tensorferry::gateway
