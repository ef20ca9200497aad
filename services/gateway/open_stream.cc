// ModelStreamInfer. A call's requests run side by side, and one that fails does not end it.

#include <fmt/core.h>

#include "base/text.h"
#include "gateway/open_request.h"
#include "gateway/rpc/services.h"

namespace tensorferry::gateway {
namespace {

using inference::ModelStreamInferResponse;

// A gateway that is stopping closes a stream once that has been idle for this long.
constexpr Duration kIdleTimeAtStop = std::chrono::seconds(1);

RawResponse InStream(RawResponse response, const std::string& error = {}) {
  ModelStreamInferResponse wrapper;
  wrapper.set_error_message(error);
  RawResponse raw(wrapper);
  raw.AppendField(ModelStreamInferResponse::kInferResponseFieldNumber, std::move(response));
  return raw;
}

class OpenStream final : public Call::Member, public std::enable_shared_from_this<OpenStream> {
 public:
  OpenStream(GatewayState& gateway, std::shared_ptr<Call> call)
      : gateway_(gateway), call_(std::move(call)) {}

  void Run();
  void ReadNext();
  void OnRequestEnded();

 private:
  void OnTick(base::Time now) override;
  void OnAbort(const Failure&) override { Leave(); }

  void BeginIfAdmitted();
  void OnRead(grpc::ByteBuffer* buffer);
  void Finish(const grpc::Status& status);
  void Leave();

  GatewayState& gateway_;
  const std::shared_ptr<Call> call_;
  std::optional<Admission::Claim> room_;
  bool has_begun_ = false;
  bool is_closed_ = false;  // The client's side.
  bool has_left_ = false;
  int requests_ = 0;
  base::Time last_active_ = base::Clock::now();
};

class StreamedInference final : public OpenInference {
 public:
  StreamedInference(GatewayState& gateway, const std::shared_ptr<Call>& call,
                    std::shared_ptr<OpenStream> stream, grpc::ByteBuffer& buffer)
      : OpenInference(gateway, call), stream_(std::move(stream)) {
    buffer_.Swap(&buffer);
  }

 private:
  void Begin() override {
    Load(buffer_, false, [this] { LetStreamGoOn(); });
  }

  void OnOutput(const Message& message) override {
    call().Write(InStream(request().Respond(request().Select(message), false)));
  }

  void OnLastOutput() override {
    request().CheckComplete(pipeline());
    if (request().wants_final_response()) call().Write(InStream(request().Respond({}, true)));
  }

  bool owns_call() const override { return false; }

  void Report(const std::optional<Failure>& failure) override {
    if (failure) {
      const std::string text =
          fmt::format("{}: {}", NameOf(failure->code()), base::Printable(failure->what()));
      call().Write(InStream(request().Respond({}, true), text));
    }
    LetStreamGoOn();
    stream_->OnRequestEnded();
  }

  // The stream has room for one message at a time.
  void LetStreamGoOn() {
    if (!std::exchange(has_let_go_on_, true)) stream_->ReadNext();
  }

  const std::shared_ptr<OpenStream> stream_;
  grpc::ByteBuffer buffer_;
  bool has_let_go_on_ = false;
};

void OpenStream::Run() {
  gateway_.Authenticate(call_->headers().authorization);
  call_->Join(shared_from_this());
  if (const std::uint32_t most = gateway_.spec.gateway.max_requests;
      ++gateway_.open_streams > most) {
    throw Failure(Code::kResourceExhausted,
                  fmt::format("{} streams are open, which is gateway.max_requests", most));
  }
  room_.emplace(*gateway_.admission, Admission::kStream, 0,
                gateway_.Waker(call_, [weak = weak_from_this()] {
                  if (const auto self = weak.lock()) self->BeginIfAdmitted();
                }));
  BeginIfAdmitted();
}

void OpenStream::BeginIfAdmitted() {
  if (room_ && room_->granted() && !std::exchange(has_begun_, true)) ReadNext();
}

void OpenStream::ReadNext() {
  if (has_left_) return;
  call_->Read([weak = weak_from_this()](grpc::ByteBuffer* buffer) {
    if (const auto self = weak.lock()) self->OnRead(buffer);
  });
}

void OpenStream::OnRead(grpc::ByteBuffer* buffer) {
  if (has_left_) return;
  if (buffer == nullptr) {
    is_closed_ = true;
    room_.reset();
    if (requests_ == 0) Finish(grpc::Status::OK);
    return;
  }
  ++requests_;
  std::make_shared<StreamedInference>(gateway_, call_, shared_from_this(), *buffer)->Run();
}

void OpenStream::OnRequestEnded() {
  last_active_ = base::Clock::now();
  if (--requests_ == 0 && is_closed_) Finish(grpc::Status::OK);
}

void OpenStream::OnTick(base::Time now) {
  const Duration idle = now - last_active_;
  if (room_ && !room_->granted() && idle > gateway_.service.config().send_timeout) {
    Finish(ToStatus(room_->Refusal()));
  } else if (gateway_.admission->closed() && requests_ == 0 && idle > kIdleTimeAtStop) {
    Finish({grpc::UNAVAILABLE, "this gateway is stopping"});
  }
}

void OpenStream::Finish(const grpc::Status& status) {
  call_->End(status);
  Leave();
}

void OpenStream::Leave() {
  if (std::exchange(has_left_, true)) return;
  room_.reset();
  --gateway_.open_streams;
  call_->Leave(*this);
}

}  // namespace

void ServeModelStreamInfer(GatewayState& gateway, const std::shared_ptr<Call>& call) {
  std::make_shared<OpenStream>(gateway, call)->Run();
}

}  // namespace tensorferry::gateway
