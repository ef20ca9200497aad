#include "bench/contender.h"
#include "cli/trial.h"

namespace tensorferry::bench {
namespace {

class ViaTensorferry final : public Contender {
 public:
  explicit ViaTensorferry(const Side& side) : endpoint_({}, side.config), to_(Meet(side)) {}

  std::optional<base::Time> Send(const Payload& payload) override {
    endpoint_.Send(to_, payload.tensors());
    return std::nullopt;
  }

  void Receive() override { message_ = endpoint_.Recv({.timeout = kPatience}); }

  std::vector<formats::Bytes> Received() const override {
    std::vector<formats::Bytes> parts;
    if (!message_) return parts;
    for (const Tensor& tensor : message_->tensors()) parts.push_back(tensor.bytes());
    return parts;
  }

  std::string_view ReceivedPath() const override {
    return message_ ? ToString(message_->path()) : "";
  }

  void Release() override { message_.reset(); }
  void Settle() override { cli::AwaitReleases(endpoint_); }

 private:
  std::string Meet(const Side& side) const {
    std::string name;
    side.other.Write(endpoint_.name());
    side.other.Read(name);
    return name;
  }

  Endpoint endpoint_;
  Target to_;
  std::optional<Message> message_;
};

}  // namespace

std::unique_ptr<Contender> MakeTensorferry(const Side& side, const Workload& /*workload*/) {
  return std::make_unique<ViaTensorferry>(side);
}

}  // namespace tensorferry::bench
