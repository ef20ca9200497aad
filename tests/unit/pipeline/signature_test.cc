#include "pipeline/spec/signature.h"

#include <gmock/gmock.h>

#include <vector>

#include "support/errors.h"
#include "tensorferry/strings.h"

namespace tensorferry::pipeline {
namespace {

using ::testing::HasSubstr;

std::string ProblemWith(std::string_view name, DType dtype,
                        const std::vector<std::int64_t>& shape) {
  const Signature signature{{{"image", kFloat16, {{-1, 3}}}, {"any", kInt8}}};
  return signature.Check("input", name, dtype, shape).value_or("none");
}

TEST(Signature, AcceptsWhatFits) {
  EXPECT_EQ(ProblemWith("image", kFloat16, {0, 3}), "none");
  EXPECT_EQ(ProblemWith("image", kFloat16, {9, 3}), "none");
  EXPECT_EQ(ProblemWith("any", kInt8, {1, 2, 3}), "none");
  EXPECT_EQ(Signature().Check("input", "x", kBool, {}), std::nullopt);
}

TEST(Signature, RefusesAnotherNameDtypeRankOrExtent) {
  EXPECT_EQ(ProblemWith("x", kInt8, {}), "'x' is not among the pipeline's inputs: 'image', 'any'");
  EXPECT_EQ(ProblemWith("image", kFloat16, {9, 4}),
            "the input 'image' is float16[9, 4], and the pipeline declares float16[-1, 3]");
  EXPECT_THAT(ProblemWith("image", kFloat16, {9}), HasSubstr("is float16[9],"));
  EXPECT_THAT(ProblemWith("image", kFloat16, {9, 3, 1}), HasSubstr("is float16[9, 3, 1],"));
  EXPECT_THAT(ProblemWith("any", kUInt8, {1}), HasSubstr("declares int8"));
}

TEST(Signature, DtypesHaveOurNamesAndTheOpenInferenceProtocols) {
  EXPECT_EQ(ParseDType("bfloat16"), kBFloat16);
  EXPECT_EQ(ParseDType(" bf16"), kBFloat16);
  EXPECT_EQ(FromInferenceName("BYTES"), kStrings);
  EXPECT_EQ(InferenceName(kFloat32), "FP32");
  // A dtype that the protocol lacks has an empty name, which must not select it.
  EXPECT_EQ(InferenceName(kComplex64), "");
  EXPECT_EQ(FromInferenceName(""), std::nullopt);
  EXPECT_TRUE(testing::Raises<ConfigError>([] { ParseDType(""); }, {"one of"}));
}

}  // namespace
}  // namespace tensorferry::pipeline
