#include "gateway/open_request.h"

#include <gmock/gmock.h>

#include <cmath>

#include "support/errors.h"
#include "support/pattern.h"
#include "unit/gateway/fixture.h"

namespace tensorferry::gateway {
namespace {

using inference::ModelInferRequest;

class OpenRequests : public ::testing::Test {
 protected:
  OpenRequests() {
    request_.set_model_name("p");
    request_.set_id("r1");
    input_.set_name("x");
    input_.set_datatype("INT8");
    input_.add_shape(2);
  }

  void Load() {
    const grpc::Slice slice(request_.SerializeAsString());
    grpc::ByteBuffer buffer(&slice, 1);
    const RawRequest raw(buffer, OpenRequest::kBulkField);
    open_.Identify(request_);
    open_.Describe(request_);
    open_.ChooseOutputs(request_, pipeline_);
    open_.LayOut(request_, raw.bulk());
  }

  template <typename Expected = InvalidArgument>
  ::testing::AssertionResult IsRefused(std::string_view why) {
    return testing::Raises<Expected>([this] { Load(); }, {why});
  }

  // A message of tensors with these names, as the last stage would emit it.
  Message Output(const std::vector<std::string>& names) {
    std::vector<TensorRef> tensors;
    tensors.reserve(names.size());
    for (const std::string& name : names)
      tensors.push_back(testing::PatternTensor(5, name[0], name));
    Endpoint sender({}, QuietConfig(sandbox_));
    Endpoint receiver({}, QuietConfig(sandbox_));
    sender.Send(receiver.name(), tensors);
    return receiver.Recv({.timeout = std::chrono::seconds(30)});
  }

  testing::Sandbox sandbox_;
  const pipeline::PipelineSpec pipeline_ = TwoStages().pipelines[0];
  OpenRequest open_;
  ModelInferRequest request_;
  ModelInferRequest::InferInputTensor& input_ = *request_.add_inputs();
};

TEST_F(OpenRequests, RawContentsMustMatchTheShapeAndTheInputs) {
  request_.add_raw_input_contents("abc");
  EXPECT_TRUE(IsRefused("INT8[2] has 2 bytes, and 3 came"));
  request_.add_raw_input_contents("ab");
  EXPECT_TRUE(IsRefused("1 inputs and 2 raw_input_contents"));
  request_.mutable_raw_input_contents()->DeleteSubrange(0, 1);
  Load();
  input_.mutable_contents()->add_int_contents(1);
  EXPECT_TRUE(IsRefused("it has contents, and the request has raw_input_contents"));
}

TEST_F(OpenRequests, TypedContentsMustFitTheirDatatype) {
  input_.mutable_contents()->add_int_contents(-128);
  input_.mutable_contents()->add_int_contents(127);
  Load();
  input_.mutable_contents()->set_int_contents(1, 128);
  EXPECT_TRUE(IsRefused("128 is no INT8"));
  input_.set_datatype("FP16");
  EXPECT_TRUE(IsRefused("FP16 goes in raw_input_contents"));
  input_.set_datatype("int8");
  EXPECT_TRUE(IsRefused("no datatype of the protocol"));
}

TEST_F(OpenRequests, RefusesWhatTheGatewayDoesNotHave) {
  request_.add_raw_input_contents("ab");
  (*input_.mutable_parameters())["shared_memory_region"].set_string_param("region");
  EXPECT_TRUE(IsRefused("no shared_memory_region extension"));
  request_.set_model_version("2");
  EXPECT_TRUE(IsRefused<Failure>("only version 1"));
  (*request_.mutable_parameters())["heat"].set_double_param(NAN);
  EXPECT_TRUE(IsRefused("'heat' is not a finite number"));
}

TEST_F(OpenRequests, RespondsWithTheRequestedOutputsInTheRequestedOrder) {
  request_.add_raw_input_contents("ab");
  request_.add_outputs()->set_name("z");
  request_.add_outputs()->set_name("y");
  Load();
  const Message message = Output({"y", "unwanted", "z"});
  grpc::Slice bytes;
  ASSERT_TRUE(open_.Respond(open_.Select(message), true).Finish().DumpToSingleSlice(&bytes).ok());
  open_.CheckComplete(pipeline_);

  inference::ModelInferResponse response;
  ASSERT_TRUE(response.ParseFromArray(bytes.begin(), static_cast<int>(bytes.size())));
  EXPECT_EQ(response.id(), "r1");
  EXPECT_TRUE(response.parameters().at("triton_final_response").bool_param());
  ASSERT_EQ(response.outputs_size(), 2);
  ASSERT_EQ(response.raw_output_contents_size(), 2);
  for (int i = 0; i < 2; ++i) {
    const std::string& name = request_.outputs(i).name();
    EXPECT_EQ(response.outputs(i).name(), name);
    EXPECT_EQ(response.outputs(i).datatype(), "UINT8");
    EXPECT_TRUE(
        testing::HasPattern(std::as_bytes(std::span(response.raw_output_contents(i))), 5, name[0]));
  }
}

TEST_F(OpenRequests, AMissingOutputIsAnError) {
  request_.add_raw_input_contents("ab");
  request_.add_outputs()->set_name("z");
  Load();
  const auto check = [this] { open_.CheckComplete(pipeline_); };
  EXPECT_TRUE(testing::Raises<Failure>(check, {"stage 'b' ended without any output"}));
  open_.Select(Output({"y"}));
  EXPECT_TRUE(testing::Raises<InvalidArgument>(check, {"the requested output 'z'"}));
}

}  // namespace
}  // namespace tensorferry::gateway
