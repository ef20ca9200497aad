// Streams numbered messages of 64 KiB for ever, one in each step.

#include <tensorferry/tensorferry.h>

#include <memory>
#include <vector>

namespace {

void Count(const tensorferry::Request& request, std::int64_t number) {
  const std::vector<std::int64_t> values(8192, number);
  request.Emit({{"i", values.data(), tensorferry::kInt64, {std::ssize(values)}}});
  request.Continue([number](const tensorferry::Request& same) { Count(same, number + 1); });
}

class Counting final : public tensorferry::Handler {
 public:
  void OnMessage(const tensorferry::Message& message,
                 const tensorferry::Request& request) override {
    message.contains("once") ? request.Emit({}) : Count(request, 0);
  }
};

}  // namespace

int main(int argc, char** argv) {
  return tensorferry::WorkerMain(
      argc, argv, [](const tensorferry::StageOptions&) { return std::make_unique<Counting>(); });
}
