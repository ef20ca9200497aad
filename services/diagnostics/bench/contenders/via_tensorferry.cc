#include <fcntl.h>

#include "cli/system.h"
#include "diagnostics/bench/contender.h"
#include "diagnostics/common/helpers.h"
#include "transport/keys.h"

namespace tensorferry::diagnostics::bench {
namespace {

constexpr std::int64_t kTinyCap = kMiB;

class ViaTensorferry final : public Contender {
 public:
  ViaTensorferry(const Side& side, const Workload& workload, const Config& config)
      : endpoint_({}, config), to_(Meet(side)) {
    if (workload.pattern == Pattern::kStep) {
      requests_.clear();
      // As long as a UUID.
      for (int i = 0; i < workload.batch; ++i) requests_.push_back({fmt::format("{:036}", i)});
    }
    if (config.arena_max == kTinyCap) ballast_ = endpoint_.Empty({kTinyCap}, kUInt8);
  }

  std::optional<base::Time> Send(const Payload& payload) override {
    endpoint_.Send(to_, payload.tensors(), requests_[next_request_]);
    if (++next_request_ == requests_.size()) next_request_ = 0;
    return std::nullopt;
  }

  void Receive() override { message_ = endpoint_.Recv({.timeout = kWaitTimeout}); }

  std::vector<formats::Bytes> Received() const override {
    std::vector<formats::Bytes> parts;
    if (!message_) return parts;
    parts.reserve(message_->size());
    for (std::size_t i = 0; i < message_->size(); ++i) parts.push_back(message_->at(i).bytes());
    return parts;
  }

  std::string_view ReceivedPath() const override {
    return message_ ? ToString(message_->path()) : "";
  }

  void Release() override { message_.reset(); }
  void AwaitRelease() override { AwaitReleases(endpoint_); }

 private:
  std::string Meet(const Side& side) const {
    std::string name;
    side.other.Write(endpoint_.address());
    side.other.Read(name);
    return name;
  }

  Endpoint endpoint_;
  Target to_;
  std::vector<SendOptions> requests_ = {SendOptions()};
  std::size_t next_request_ = 0;
  std::optional<Buffer> ballast_;
  std::optional<Message> message_;
};

std::unique_ptr<Contender> MakeRing(const Side& side, const Workload& workload, Duration spin) {
  Config config = side.config;
  config.lane = Lane::kRing;
  config.spin = spin;
  return std::make_unique<ViaTensorferry>(side, workload, config);
}

// Gives both processes one key.
void ShareKey(const Side& side, Config& config) {
  config.curve_key = side.scratch + "/key";
  config.curve_allow = side.scratch + "/allowed";
  if (!side.leads) return side.other.Await();
  const auto write = [](const std::string& path, const std::string& line) {
    cli::WriteAll(cli::OpenFile(path, O_WRONLY | O_CREAT), std::as_bytes(std::span(line)), path);
  };
  const auto pair = transport::KeyPair::Generate();
  write(config.curve_key, "secret " + transport::ToHex(pair.secret));
  write(config.curve_allow, "public " + transport::ToHex(pair.public_key));
  side.other.Write("written");
}

}  // namespace

std::unique_ptr<Contender> MakeTensorferry(const Side& side, const Workload& workload) {
  Config config = side.config;
  const bool has_keys = workload.pattern == Pattern::kOverTls;
  config.curve_key = config.curve_allow = "";
  if (has_keys) ShareKey(side, config);
  if ((workload.pattern == Pattern::kOverTcp || has_keys) && !side.leads) {
    config.run_dir = side.scratch + "/other-node";
    config.listen = "tcp://127.0.0.1:0";
  } else if (workload.pattern == Pattern::kAtTheCap) {
    config.arena_max = kTinyCap;
    config.on_full = OnFull::kSpill;
    config.log_level = LogLevel::kError;
  }
  return std::make_unique<ViaTensorferry>(side, workload, config);
}

std::unique_ptr<Contender> MakeSleepingRing(const Side& side, const Workload& workload) {
  return MakeRing(side, workload, {});
}

std::unique_ptr<Contender> MakeSpinningRing(const Side& side, const Workload& workload) {
  return MakeRing(side, workload, std::chrono::microseconds(200));
}

}  // namespace tensorferry::diagnostics::bench
