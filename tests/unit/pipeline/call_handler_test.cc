#include <gmock/gmock.h>

#include "support/errors.h"
#include "support/pattern.h"
#include "tensorferry/stage.h"

namespace tensorferry {
namespace {

// Echoes each message twice, in two steps, and at the end says how many there were.
class Twice final : public Handler {
 public:
  void OnMessage(const Message& message, const Request& request) override {
    if (message.size() == 0) throw InvalidArgument("it is empty");
    request.state() = request.state().has_value() ? std::any_cast<int>(request.state()) + 1 : 1;
    request.Emit({message.at(0).Ref()}, request.parameters());
    request.Continue(
        [message](const Request& same) { same.Emit({message.at(0).Ref()}, "", "next"); });
  }

  void OnEnd(const Request& request) override {
    request.Emit({}, std::to_string(std::any_cast<int>(request.state())));
  }
  void OnCancel(const Request&) override { ++cancels; }

  int cancels = 0;
};

TEST(CallHandler, RunsARequestWithNoWorker) {
  Twice handler;
  const std::vector<HandlerOutput> outputs = CallHandler(
      handler, {{testing::PatternTensor(8, 1)}, {testing::PatternTensor(9, 2)}}, R"({"a":1})");
  ASSERT_EQ(outputs.size(), 5);
  EXPECT_EQ(outputs[0].message.meta(), R"({"a":1})");
  EXPECT_EQ(outputs[3].to, "next");
  EXPECT_TRUE(testing::HasPattern(outputs[3].message.at(0).bytes(), 9, 2));
  EXPECT_EQ(outputs[4].message.meta(), "2");

  EXPECT_TRUE(testing::Raises<InvalidArgument>(
      [&] { CallHandler(handler, {std::vector<TensorRef>()}); }, {"it is empty"}));
  EXPECT_EQ(handler.cancels, 1);
}

}  // namespace
}  // namespace tensorferry
