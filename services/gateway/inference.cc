#include "gateway/inference.h"

#include <fmt/core.h>
#include <malloc.h>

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
// Python's parser, for one, fails on much deeper values.
constexpr int kDeepestParameters = 100;
constexpr std::uint64_t kQuickWorkBytes = 16 * kKiB;
// Less than this does not count as progress of an upload.
constexpr std::uint64_t kUploadStepBytes = 64 * kKiB;
// After parsing this much, the heap is given back to the system.
constexpr std::uint64_t kTrimAfterBytes = 16 * kMiB;

// A client cancels at its deadline. Ours is later, by the call's way here and by gRPC's rounding.
Duration DeadlineSlack(Duration timeout) {
  return std::chrono::milliseconds(50) + std::min<Duration>(timeout / 50, std::chrono::seconds(1));
}

Failure DeadlinePassed() {
  return {Code::kDeadlineExceeded,
          "the call's deadline, the request's timeout or gateway.request_timeout has passed"};
}

// Takes valid JSON.
int DepthOf(std::string_view json) {
  int depth = 0;
  int deepest = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < json.size(); ++i) {
    if (json[i] == '"') in_string = !in_string;
    if (json[i] == '\\') ++i;
    if (in_string) continue;
    if (json[i] == '[' || json[i] == '{') deepest = std::max(deepest, ++depth);
    if (json[i] == ']' || json[i] == '}') --depth;
  }
  return deepest;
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

Inference::Inference(GatewayState& gateway, std::shared_ptr<Call> call)
    : gateway_(gateway),
      call_(std::move(call)),
      deadline_(std::min(call_->client_deadline(),
                         base::After(times_.arrived, gateway.spec.gateway.request_timeout))) {
  route_.set_client_id(call_->headers().request_id);
  if (pipeline::IsTraceparent(call_->headers().traceparent))
    route_.set_traceparent(call_->headers().traceparent);
  if (!gateway.tracer.Samples(route_.traceparent())) return;
  route_.set_traced(true);
  route_.set_traceparent(span_.emplace(route_.traceparent()).traceparent());
}

void Inference::Run() {
  call_->Join(shared_from_this());
  Attempt([this] { Begin(); });
}

void Inference::Attempt(const Step& step) {
  if (ended_) return;
  const std::shared_ptr<Inference> self = shared_from_this();
  try {
    step();
  } catch (const std::exception& error) {
    End(Failure::Of(error));
  }
}

Inference::Step Inference::Later(Step step) {
  return [weak = weak_from_this(), step = std::move(step)] {
    if (const auto self = weak.lock()) self->Attempt(step);
  };
}

Inference::Step Inference::Posted(Step step) {
  return [weak = std::weak_ptr(call_), task = Later(std::move(step))] {
    if (const auto call = weak.lock()) call->Post(task);
  };
}

void Inference::Work(std::uint64_t bytes, Step work, Step then) {
  if (bytes <= kQuickWorkBytes) {
    work();
    return then();
  }
  is_working_ = true;
  gateway_.loaders.Post(
      [this, self = shared_from_this(), work = std::move(work), then = std::move(then)]() mutable {
        std::optional<Failure> failure;
        try {
          const base::Interrupt interrupt(
              [this] { return is_aborted_ || base::Clock::now() >= deadline_; });
          std::exchange(work, nullptr)();
        } catch (const std::exception& error) {
          failure = Failure::Of(error);
        }
        call_->Post([this, self, failure, then] {
          is_working_ = false;
          if (abort_) return OnAbort(*abort_);
          if (failure_while_working_) return End(failure_while_working_);
          failure ? End(failure) : Attempt(then);
        });
      });
}

void Inference::Await(std::shared_ptr<Admission::Claim>& claim, Admission::Room room,
                      std::uint64_t bytes, Step then) {
  // The claim may be granted on another thread before it has been asked, so either may go on.
  const Step go_on = Later([this, &claim, next = std::make_shared<Step>(std::move(then))] {
    if (!*next || !claim->granted()) return;
    awaited_.reset();
    std::exchange(*next, nullptr)();
  });
  claim = std::make_shared<Admission::Claim>(*gateway_.admission, room, bytes,
                                             gateway_.Waker(call_, go_on));
  awaited_ = claim;
  awaited_since_ = base::Clock::now();
  go_on();
}

void Inference::Admit() {
  gateway_.Authenticate(call_->headers().authorization);
  reservation_.emplace(*gateway_.admission);
}

void Inference::ReadFirst(std::function<void(grpc::ByteBuffer&)> then) {
  Await(read_room_, Admission::kMessage, 0, [this, then = std::move(then)] {
    upload_progress_ = base::Clock::now();
    Read([then](grpc::ByteBuffer* buffer) {
      if (buffer == nullptr) throw InvalidArgument("the call has no request");
      then(*buffer);
    });
  });
}

void Inference::Read(std::function<void(grpc::ByteBuffer*)> then) {
  is_reading_ = true;
  call_->Read([this, weak = weak_from_this(), then = std::move(then)](grpc::ByteBuffer* buffer) {
    const auto self = weak.lock();
    if (!self) return;
    is_reading_ = false;
    bytes_since_progress_ += buffer == nullptr ? 0 : buffer->Length();
    if (bytes_since_progress_ >= kUploadStepBytes) {
      upload_progress_ = base::Clock::now();
      bytes_since_progress_ = 0;
    }
    Attempt([&] { then(buffer); });
  });
}

// A first message may be large, and shows no progress until it is whole.
void Inference::CheckUpload(base::Time now) {
  const Duration idle = now - upload_progress_;
  const bool keeps_others_out = (read_room_ || inputs_) &&
                                idle > gateway_.service.config().peer_timeout &&
                                gateway_.admission->IsWantedSince(upload_progress_);
  if (!keeps_others_out && (!inputs_ || idle <= gateway_.spec.gateway.stall_timeout)) return;
  End(Failure(
      Code::kDeadlineExceeded,
      keeps_others_out
          ? "the upload has made no progress for peer_timeout, and other requests need its room"
          : "the upload has made no progress for gateway.stall_timeout"));
}

void Inference::OnTick(base::Time now) {
  if (is_working_) return;
  if (now >= deadline_) {
    // Its status would wait behind the outputs that the client is not reading.
    if (owns_call() && call_->writing_since() != base::kNever)
      return call_->Abort(DeadlinePassed());
    End(DeadlinePassed());
  }
  if (ended_) return;
  if (is_reading_) return CheckUpload(now);
  const auto awaited = awaited_.lock();
  if (awaited && !awaited->granted() &&
      now - awaited_since_ > gateway_.service.config().send_timeout)
    End(awaited->Refusal());
}

void Inference::OnAbort(const Failure& failure) {
  is_aborted_ = true;
  if (is_working_) {
    abort_ = failure;
    return;
  }
  // A request whose outputs were not all written is not OK after all.
  if (!failure_) ended_ = false;
  End(failure);
  Conclude();
}

RawRequest Inference::Open(grpc::ByteBuffer& buffer, int bulk_field) const {
  if (buffer.Length() > gateway_.spec.gateway.max_message) {
    throw Failure(
        Code::kResourceExhausted,
        fmt::format("a message of {} bytes is over gateway.max_message ({}). {}", buffer.Length(),
                    base::FormatBytes(gateway_.spec.gateway.max_message), kUseChunks));
  }
  return {buffer, bulk_field};
}

void Inference::Parse(const RawRequest& raw, google::protobuf::Message& message) {
  if (raw.rest_size() > kKiB) ChargeForParse(raw.ParsedSize(message));
  raw.ParseRest(message);
}

void Inference::ChargeForParse(std::uint64_t bytes) {
  reservation_->Charge(bytes);
  parsed_bytes_ += bytes;
}

void Inference::EndParse() {
  if (parsed_bytes_ > kTrimAfterBytes) ::malloc_trim(0);
  if (parsed_bytes_ != 0) reservation_->Refund(std::exchange(parsed_bytes_, 0));
}

void Inference::Describe(Description description) {
  if (!description.id.empty()) route_.set_client_id(description.id);
  if (route_.client_id().empty()) route_.set_client_id(fmt::format("{:016x}", base::RandomId()));
  pipeline_ = &gateway_.Find(description.pipeline);
  if (std::max(route_.client_id().size(), description.session.size()) > kLongestId)
    throw InvalidArgument(
        fmt::format("a request's id or session has at most {} bytes", kLongestId));
  const std::string& parameters = description.parameters;
  if (parameters.size() > kLongestParameters || (!parameters.empty() && !IsJsonObject(parameters)))
    throw InvalidArgument("the parameters must be a JSON object of at most 1 MiB");
  if (DepthOf(parameters) > kDeepestParameters)
    throw InvalidArgument(fmt::format("the parameters may be nested {} deep", kDeepestParameters));
  if (parameters.size() > kKiB) reservation_->Charge(parameters.size());
  route_.set_parameters(parameters.empty() ? "{}" : parameters);
  route_.set_priority(description.priority);
  session_ = std::move(description.session);
  if (description.timeout)
    deadline_ = std::min(deadline_, base::After(times_.arrived, *description.timeout));
  streams_input_ = description.streams_input;
  for (const pipeline::TensorSpec& input : pipeline_->inputs.tensors) {
    if (!input.optional) missing_inputs_.insert(input.name);
  }
  for (const pipeline::TensorSpec& output : pipeline_->outputs.tensors) {
    if (!output.optional) missing_outputs_.insert(output.name);
  }
}

void Inference::JoinSequence(Sequences::Marks marks) {
  if (turn_) return;
  turn_.emplace(gateway_.sequences, std::move(marks),
                gateway_.Waker(call_, Later([this] {
                                 if (is_submitted_ && routed_ == nullptr) Route();
                               })));
}

void Inference::Expect(protocol::Layout layout) {
  std::erase_if(missing_inputs_,
                [&](const std::string& name) { return layout.Find(name).has_value(); });
  const std::uint64_t bytes = layout.end();
  inputs_.emplace(std::move(layout), pipeline_->inputs, *reservation_);
  if (!streams_input_) RequireInputs();
  // A large message of a stream is charged until its memory is free.
  if (streams_input_ && inputs_->arena_bytes() != 0) {
    input_lease_ = reservation_->Detach(bytes);
    return;
  }
  CountInputCharge(bytes);
}

// Of earlier meta and small messages, only a window and the last one can still be here.
void Inference::CountInputCharge(std::uint64_t bytes) {
  const std::uint64_t unread = std::min(input_charge_, pipeline::kStageWindow + last_input_bytes_);
  if (unread != input_charge_) reservation_->Refund(input_charge_ - unread);
  input_charge_ = unread + bytes;
  last_input_bytes_ = bytes;
}

void Inference::RequireInputs() const {
  if (!missing_inputs_.empty())
    throw InvalidArgument(
        fmt::format("the input {} is missing", base::Quote(*missing_inputs_.begin())));
}

void Inference::Allocate(Step fill, Step then) {
  const std::uint64_t bytes = inputs_->arena_bytes();
  const Step allocate = [this, bytes, fill = std::move(fill), then = std::move(then)] {
    Work(
        bytes,
        [this, fill] {
          inputs_->Allocate(
              gateway_.service.endpoint(),
              std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<void>>>(
                  std::move(arena_room_), std::move(input_lease_)));
          fill();
          upload_progress_ = base::Clock::now();
        },
        then);
  };
  bytes == 0 ? allocate() : Await(arena_room_, Admission::kArena, bytes, allocate);
}

void Inference::Submit(std::string meta, Step more) {
  if (meta.size() > kKiB) {
    reservation_->Charge(meta.size());
    CountInputCharge(meta.size());
  }
  // Its stream would wait for its turn, and so never bring the rest of the earlier one.
  if (turn_ && more && routed_ == nullptr && turn_->FollowsOpenInput())
    throw Failure(Code::kFailedPrecondition,
                  "an earlier request of its sequence still awaits more input");
  if (turn_) turn_->SetInputOpen(more != nullptr);
  meta_ = std::move(meta);
  more_ = std::move(more);
  const auto finish = [this] {
    if (inputs_) held_ = inputs_->Finish(gateway_.service.endpoint());
    inputs_.reset();
    if (!more_) RequireInputs();
  };
  Work(inputs_ ? inputs_->bytes_to_check() : 0, finish, [this] {
    if (!std::exchange(is_submitted_, true)) times_.read = base::Clock::now();
    if (routed_ != nullptr) return Forward();
    if (!turn_ || turn_->is_due()) Route();
  });
}

void Inference::Route() {
  std::shared_ptr<Affinity> sequence = turn_ ? turn_->Begin() : nullptr;
  route_.set_sequence(sequence ? sequence->id : 0);
  times_.routed = base::Clock::now();
  routed_ = &gateway_.dispatcher.Submit(
      {*pipeline_, route_, deadline_, session_, std::move(sequence), span_ ? &*span_ : nullptr,
       Posted([this] { WriteOutputs(); }), Posted([this] { GoOnWithInputs(); })});
  std::string().swap(*route_.mutable_parameters());
  Forward();
  WriteOutputs();
}

void Inference::Forward() {
  if (gateway_.dispatcher.AddInput(*routed_, std::exchange(held_, std::nullopt),
                                   std::exchange(meta_, {}), !more_))
    call_->Post(Later([this] { GoOnWithInputs(); }));
}

void Inference::GoOnWithInputs() { std::exchange(more_, nullptr)(); }

void Inference::WriteOutputs() {
  // One output goes even without room, so that the requests of a stream take turns.
  do {
    const RoutedRequest::Output output = gateway_.dispatcher.Next(*routed_);
    if (output.ended && !missing_outputs_.empty()) {
      throw Failure(Code::kInternal,
                    fmt::format("{} ended without the output {}", pipeline_->DescribeReplying(),
                                base::Quote(*missing_outputs_.begin())));
    }
    if (output.ended) {
      times_.left_pipeline = base::Clock::now();
      OnLastOutput();
    }
    if (!output.message) return;
    for (std::size_t i = 0; i < output.message->size(); ++i)
      CheckOutput(output.message->at(i), output.message->stage());
    TimeOutput();
    OnOutput(*output.message);
  } while (call_->has_room());
  call_->AfterWrites(Later([this] { WriteOutputs(); }));
}

void Inference::TimeOutput() {
  const base::Time now = base::Clock::now();
  gateway_.service.recorder().Observe(
      last_output_ ? metrics::kGatewayOutputGap : metrics::kGatewayFirstOutput, {pipeline_->name},
      now - last_output_.value_or(times_.arrived));
  last_output_ = now;
}

void Inference::CheckOutput(const Tensor& tensor, const std::string& stage) {
  try {
    std::string_view bytes(static_cast<const char*>(tensor.data()), tensor.nbytes());
    const std::vector<std::int64_t> shape =
        OuterShape(tensor.name(), tensor.dtype(), tensor.shape(), bytes);
    if (const auto problem =
            pipeline_->outputs.Check("output", tensor.name(), tensor.dtype(), shape))
      throw InvalidArgument(*problem);
  } catch (const InvalidArgument& error) {
    throw Failure(Code::kInternal, fmt::format("stage {}: {}", base::Quote(stage), error.what()));
  }
  if (const auto found = missing_outputs_.find(tensor.name()); found != missing_outputs_.end())
    missing_outputs_.erase(found);
}

void Inference::End(std::optional<Failure> failure) {
  if (is_working_) {
    is_aborted_ = true;
    if (!failure_while_working_) failure_while_working_ = std::move(failure);
    return;
  }
  if (std::exchange(ended_, true)) return;
  const bool is_cancel = failure && failure->code() == Code::kCancelled;
  const Duration slack = is_cancel ? DeadlineSlack(deadline_ - times_.arrived) : Duration::zero();
  if (failure && base::Clock::now() + slack >= deadline_) failure = DeadlinePassed();
  failure_ = std::move(failure);
  if (routed_ != nullptr)
    gateway_.dispatcher.Remove(*std::exchange(routed_, nullptr),
                               failure_ ? failure_->code() : Code::kOk);
  read_room_.reset();
  arena_room_.reset();
  input_lease_.reset();
  inputs_.reset();
  held_.reset();
  more_ = nullptr;
  call_->AfterWrites([self = shared_from_this()] { self->Conclude(); });
}

void Inference::Record(Code code) {
  const std::string name = pipeline_ != nullptr ? pipeline_->name : "";
  metrics::Recorder& recorder = gateway_.service.recorder();
  recorder.Add(metrics::kGatewayRequests, {name, std::string(NameOf(code))});
  if (!failure_)
    recorder.Observe(metrics::kGatewaySeconds, {name}, base::Clock::now() - times_.arrived);
  // Whoever has no token must not be able to fill the traces.
  if (pipeline_ == nullptr) return;
  gateway_.statistics.Add(name, times_, !failure_);
  if (!span_) return;
  span_->NoteEnd();
  pb::Spans spans = span_->Report("infer " + name, code,
                                  {{"pipeline", name}, {"request_id", route_.client_id()}});
  spans.mutable_spans(0)->set_is_server(true);
  if (failure_) spans.mutable_spans(0)->set_error(ToStatus(*failure_).error_message());
  gateway_.tracer.Export(spans);
}

void Inference::Conclude() {
  if (std::exchange(concluded_, true)) return;
  const std::shared_ptr<Inference> self = shared_from_this();
  const Code code = failure_ ? failure_->code() : Code::kOk;
  Record(code);
  if (base::LogEnabled(LevelOf(code))) {
    base::Log(
        LevelOf(code), "{} {}", pipeline::DescribeRequest(route_.client_id(), route_.traceparent()),
        failure_ ? fmt::format("ends with {}: {}", NameOf(code), failure_->what()) : "is done");
  }
  Report(failure_);
  if (parsed_bytes_ > kTrimAfterBytes) gateway_.loaders.Post([] { ::malloc_trim(0); });
  if (turn_ && !failure_) turn_->Succeed();
  turn_.reset();
  reservation_.reset();
  call_->Leave(*this);
}

void Inference::Report(const std::optional<Failure>& failure) {
  call_->End(failure ? ToStatus(*failure) : grpc::Status::OK);
}

}  // namespace tensorferry::gateway
