// Doubles a number in batches, and says when its hooks run.

#include <tensorferry/tensorferry.h>

#include <array>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <memory>

namespace {

class Doubling final : public tensorferry::Handler {
 public:
  explicit Doubling(std::string sick) : sick_(std::move(sick)) {}

  void OnBatch(std::span<const tensorferry::Message> messages,
               std::span<const tensorferry::Request> requests) override {
    for (std::size_t i = 0; i < messages.size(); ++i) {
      std::int64_t value = 0;
      std::memcpy(&value, messages[i]["x"].data(), sizeof value);
      const std::array<std::int64_t, 2> result = {2 * value, std::ssize(messages)};
      if (value < 0) {
        requests[i].Fail(tensorferry::InvalidArgument("negative"));
      } else {
        requests[i].Emit({{"y", result.data(), tensorferry::kInt64, {2}}});
      }
    }
  }

  void OnCancel(const tensorferry::Request&) override { std::cerr << "cancel hook\n"; }
  bool IsHealthy() override { return !std::filesystem::exists(sick_); }
  void OnClose() override { std::cerr << "close hook\n"; }

 private:
  const std::string sick_;
};

}  // namespace

int main(int argc, char** argv) {
  return tensorferry::WorkerMain(argc, argv, [](const tensorferry::StageOptions& options) {
    return std::make_unique<Doubling>(options.at("sick"));
  });
}
