#include "gateway/inference.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/interrupt.h"
#include "base/log.h"
#include "base/random.h"
#include "base/text.h"
#include "metrics/families.h"

namespace tensorferry::gateway {
namespace {

constexpr std::size_t kLongestId = 1024;
constexpr std::size_t kLongestParameters = kMiB;
// Parsing can turn one byte of protobuf into a 64-bit number.
constexpr std::uint64_t kParsedGrowth = 8;
// A client's own timer and ours do not run out at the same instant.
constexpr Duration kDeadlineSlack = std::chrono::milliseconds(10);

// W3C Trace Context says to ignore a malformed header.
bool IsTraceparent(std::string_view text) {
  constexpr std::string_view kForm = "00-00000000000000000000000000000000-0000000000000000-00";
  return std::ranges::equal(text, kForm, [](char c, char form) {
    return form == '-' ? c == '-' : (c >= '0' && c <= '9') || (c >= 'a' && c <= 'f');
  });
}

bool IsJsonObject(std::string_view text) {
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  return first != std::string_view::npos && text[first] == '{' &&
         text.find('\0') == std::string_view::npos && nlohmann::json::accept(text);
}

LogLevel LevelOf(Code code) {
  return code == Code::kInternal || code == Code::kUnavailable || code == Code::kDataLoss
             ? LogLevel::kWarning
             : LogLevel::kDebug;
}

}  // namespace

Inference::Inference(GatewayState& gateway, Call& call)
    : gateway_(gateway),
      call_(call),
      deadline_(call.Deadline(gateway.spec.gateway.request_timeout)) {
  route_.set_client_id(HeaderOf(call.context(), "x-request-id"));
  if (const std::string trace = HeaderOf(call.context(), "traceparent"); IsTraceparent(trace))
    route_.set_traceparent(trace);
}

Inference::~Inference() {
  const std::string name = pipeline_ != nullptr ? pipeline_->name : "";
  gateway_.service.recorder().Add(metrics::kGatewayRequests, {name, std::string(NameOf(outcome_))});
  if (outcome_ != Code::kOk) return;
  gateway_.service.recorder().Observe(metrics::kGatewaySeconds, {name},
                                      base::Clock::now() - started_);
  base::Log(LogLevel::kDebug, "{} is done",
            pipeline::DescribeRequest(route_.client_id(), route_.traceparent()));
}

std::optional<Failure> Inference::Attempt(const std::function<void()>& steps) {
  try {
    const base::Interrupt interrupt(
        [this] { return base::Clock::now() >= deadline_ || call_.IsCancelled(); });
    steps();
    return std::nullopt;
  } catch (const std::exception& error) {
    routed_.reset();
    inputs_.reset();
    Failure failure = Failure::Of(error);
    if (base::Clock::now() + kDeadlineSlack >= deadline_) {
      failure = {Code::kDeadlineExceeded,
                 "the call's deadline, or gateway.request_timeout, has passed"};
    } else if (call_.IsCancelled()) {
      failure = {Code::kCancelled, "the client has gone"};
    }
    outcome_ = failure.code();
    base::Log(LevelOf(outcome_), "{} ends with {}: {}",
              pipeline::DescribeRequest(route_.client_id(), route_.traceparent()), NameOf(outcome_),
              failure.what());
    return failure;
  }
}

void Inference::Admit() {
  gateway_.Authenticate(call_.context());
  reservation_.emplace(gateway_.admission);
}

RawRequest Inference::ReadFirst(int bulk_field) {
  reservation_->BeginRead(base::After(base::Clock::now(), gateway_.service.config().send_timeout));
  // A silent client must not keep others out.
  const base::Time yield_at =
      base::After(base::Clock::now(), gateway_.service.config().peer_timeout);
  const auto overdue = [&] {
    return base::Clock::now() >
           (gateway_.admission.has_waiting_readers() ? std::min(yield_at, deadline_) : deadline_);
  };
  grpc::ByteBuffer buffer;
  if (!call_.Read(buffer, overdue)) throw InvalidArgument("the call has no request");
  return Open(buffer, bulk_field);
}

std::optional<RawRequest> Inference::Read(int bulk_field) {
  grpc::ByteBuffer buffer;
  if (!call_.Read(buffer, [this] { return base::Clock::now() > deadline_; })) return std::nullopt;
  return Open(buffer, bulk_field);
}

RawRequest Inference::Open(grpc::ByteBuffer& buffer, int bulk_field) const {
  if (buffer.Length() > limits().max_message) {
    throw Failure(
        Code::kResourceExhausted,
        fmt::format("a message of {} bytes is over gateway.max_message ({}). {}", buffer.Length(),
                    base::FormatBytes(limits().max_message), kUseChunks));
  }
  return {buffer, bulk_field};
}

void Inference::Parse(const RawRequest& raw, google::protobuf::MessageLite& message) {
  if (raw.rest_size() > 4 * kKiB) reservation_->Charge(kParsedGrowth * raw.rest_size());
  raw.ParseRest(message);
}

void Inference::Describe(const std::string& pipeline, const std::string& id,
                         const std::string& parameters) {
  if (!id.empty()) route_.set_client_id(id);
  if (route_.client_id().empty()) route_.set_client_id(fmt::format("{:016x}", base::RandomId()));
  pipeline_ = &gateway_.Find(pipeline);
  if (route_.client_id().size() > kLongestId)
    throw InvalidArgument(fmt::format("a request's id has at most {} bytes", kLongestId));
  if (parameters.size() > kLongestParameters ||
      (!parameters.empty() && !IsJsonObject(parameters))) {
    throw InvalidArgument("the parameters must be a JSON object of at most 1 MiB");
  }
  route_.set_parameters(parameters.empty() ? "{}" : parameters);
  for (const pipeline::TensorSpec& output : pipeline_->outputs.tensors) {
    if (!output.optional) missing_outputs_.insert(output.name);
  }
}

Inputs& Inference::Expect(protocol::Layout layout) {
  return inputs_.emplace(std::move(layout), pipeline_->inputs, *reservation_,
                         gateway_.service.endpoint());
}

void Inference::Send(const std::string& meta) {
  const std::vector<TensorRef> tensors = inputs_->Finish();
  routed_.emplace(gateway_.dispatcher, *pipeline_, route_, deadline_).Send(tensors, meta);
  inputs_.reset();
}

std::optional<Message> Inference::Next() {
  std::optional<Message> message = routed_->Next();
  if (!message && !missing_outputs_.empty()) {
    throw Failure(Code::kInternal, fmt::format("stage {} ended without the output {}",
                                               base::Quote(pipeline_->stages.back()),
                                               base::Quote(*missing_outputs_.begin())));
  }
  for (std::size_t i = 0; message && i < message->size(); ++i) CheckOutput(message->at(i));
  return message;
}

void Inference::CheckOutput(const Tensor& tensor) {
  try {
    std::string_view bytes(static_cast<const char*>(tensor.data()), tensor.nbytes());
    const std::vector<std::int64_t> shape =
        OuterShape(tensor.name(), tensor.dtype(), tensor.shape(), bytes);
    if (const auto problem =
            pipeline_->outputs.Check("output", tensor.name(), tensor.dtype(), shape))
      throw InvalidArgument(*problem);
  } catch (const InvalidArgument& error) {
    throw Failure(Code::kInternal,
                  fmt::format("stage {}: {}", base::Quote(pipeline_->stages.back()), error.what()));
  }
  if (const auto found = missing_outputs_.find(tensor.name()); found != missing_outputs_.end())
    missing_outputs_.erase(found);
}

grpc::Status ServeOne(GatewayState& gateway, Call& call, void (*steps)(Inference&)) {
  Inference inference(gateway, call);
  const std::optional<Failure> failure = inference.Attempt([&] {
    inference.Admit();
    steps(inference);
  });
  return failure ? ToStatus(*failure) : grpc::Status::OK;
}

}  // namespace tensorferry::gateway
