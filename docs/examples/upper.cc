// A stage in C++: it streams each string of its input "text" in capitals, after a prefix.

#include <tensorferry/tensorferry.h>

#include <cctype>
#include <memory>
#include <string>

namespace {

class Upper final : public tensorferry::Handler {
 public:
  explicit Upper(const tensorferry::StageOptions& options)
      : prefix_(options.contains("prefix") ? options.at("prefix") : "") {}

  void OnMessage(const tensorferry::Message& message,
                 const tensorferry::Request& request) override {
    const tensorferry::Strings strings = tensorferry::DecodeStrings(message["text"]);
    for (const std::string_view text : strings.values) {
      std::string upper = prefix_;
      for (const unsigned char c : text) upper += static_cast<char>(std::toupper(c));
      request.Emit({tensorferry::EncodeStrings("text", {.shape = {1}, .values = {upper}})});
    }
  }

 private:
  std::string prefix_;
};

}  // namespace

int main(int argc, char** argv) {
  return tensorferry::WorkerMain(argc, argv, [](const tensorferry::StageOptions& options) {
    return std::make_unique<Upper>(options);
  });
}
