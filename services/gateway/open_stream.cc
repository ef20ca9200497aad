// ModelStreamInfer. A call's requests run side by side, and one that fails does not end it.

#include <fmt/core.h>

#include <map>

#include "base/text.h"
#include "gateway/open_inference.h"
#include "gateway/rpc/services.h"

namespace tensorferry::gateway {
namespace {

using inference::ModelStreamInferResponse;

// A gateway that is stopping closes a stream once that has been idle for this long.
constexpr Duration kIdleTimeAtStop = std::chrono::seconds(1);

// More than any valid id and parameters.
constexpr std::uint64_t kMostPeekedBytes = 2 * kMiB;

RawResponse InStream(RawResponse response, const std::string& error = {}) {
  ModelStreamInferResponse wrapper;
  wrapper.set_error_message(error);
  RawResponse raw(wrapper);
  raw.AppendField(ModelStreamInferResponse::kInferResponseFieldNumber, std::move(response));
  return raw;
}

class StreamedInference;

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
  void OnClosed();
  void Finish(const grpc::Status& status);
  void Leave();

  GatewayState& gateway_;
  const std::shared_ptr<Call> call_;
  std::optional<Admission::Claim> room_;
  bool has_begun_ = false;
  bool is_closed_ = false;  // The client's side.
  bool has_left_ = false;
  bool has_lost_track_ = false;
  int requests_ = 0;
  // By id, the requests whose input is not complete. One that has failed stays, so that the rest of
  // its input does not count as a new request.
  std::map<std::string, std::weak_ptr<StreamedInference>> unfinished_;
  base::Time last_active_ = base::Clock::now();
};

class StreamedInference final : public OpenInference {
 public:
  StreamedInference(GatewayState& gateway, const std::shared_ptr<Call>& call,
                    std::shared_ptr<OpenStream> stream, grpc::ByteBuffer& buffer, bool is_last)
      : OpenInference(gateway, call), stream_(std::move(stream)), has_one_part_(is_last) {
    buffer_.Swap(&buffer);
  }

  // False if the request has ended, so that the stream can go on at once.
  bool AddPart(grpc::ByteBuffer& buffer, bool is_last) {
    if (has_ended()) return false;
    holds_stream_ = true;
    Attempt([&] { Load(buffer, {false, is_last}, true, [this] { LetStreamGoOn(); }); });
    return true;
  }

  void CutShort() {
    End(Failure(Code::kInvalidArgument,
                "the stream has closed, though tensorferry_more_input was set"));
  }

 private:
  void Begin() override {
    Load(buffer_, {true, has_one_part_}, false, [this] { LetStreamGoOn(); });
  }

  void OnOutput(const Message& message) override {
    call().Write(InStream(request().Respond(request().Select(message), false, message.stage())));
  }

  void OnLastOutput() override {
    request().CheckComplete(pipeline());
    if (request().wants_final_response()) call().Write(InStream(request().Respond({}, true)));
    End(std::nullopt);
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
    if (std::exchange(holds_stream_, false)) stream_->ReadNext();
  }

  const std::shared_ptr<OpenStream> stream_;
  grpc::ByteBuffer buffer_;
  const bool has_one_part_;
  bool holds_stream_ = true;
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
  if (buffer == nullptr) return OnClosed();
  using inference::ModelInferRequest;
  ModelInferRequest request;
  bool is_last = true;
  try {
    Peek(*buffer, {ModelInferRequest::kIdFieldNumber, ModelInferRequest::kParametersFieldNumber},
         kMostPeekedBytes, request);
    is_last = !OpenRequest::HasMoreInput(request);
  } catch (const InvalidArgument&) {
    // Nobody can tell which request it is of, so later ones might be taken for whole.
    has_lost_track_ = true;
  }
  if (has_lost_track_ && (!is_last || !unfinished_.empty()))
    throw InvalidArgument(
        "a stream with tensorferry_more_input cannot go on past a malformed request");
  if (const auto found = unfinished_.find(request.id()); found != unfinished_.end()) {
    const std::shared_ptr<StreamedInference> earlier = found->second.lock();
    if (is_last) unfinished_.erase(found);
    if (!earlier || !earlier->AddPart(*buffer, is_last)) ReadNext();
    return;
  }
  if (!is_last &&
      (unfinished_.size() >= gateway_.spec.gateway.max_requests || request.id().size() > kKiB))
    throw Failure(Code::kResourceExhausted,
                  "too many requests await more input, or an id is over 1024 bytes");
  ++requests_;
  const auto inference =
      std::make_shared<StreamedInference>(gateway_, call_, shared_from_this(), *buffer, is_last);
  if (!is_last) unfinished_.emplace(request.id(), inference);
  inference->Run();
}

void OpenStream::OnClosed() {
  is_closed_ = true;
  room_.reset();
  if (requests_ == 0) return Finish(grpc::Status::OK);
  for (const auto& [id, weak] : unfinished_) {
    if (const auto inference = weak.lock()) inference->CutShort();
  }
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
