#include "gateway/open_stream.h"

#include <fmt/core.h>

#include "base/interrupt.h"
#include "base/text.h"
#include "base/thread.h"

namespace tensorferry::gateway {
namespace {

using inference::ModelStreamInferResponse;

// A client may drop responses that it has not read when its stream is cancelled.
constexpr Duration kTimeToRead = std::chrono::seconds(1);

OutgoingFrame InStream(OutgoingFrame response, const std::string& error = {}) {
  ModelStreamInferResponse wrapper;
  wrapper.set_error_message(error);
  OutgoingFrame frame(wrapper);
  frame.AppendField(ModelStreamInferResponse::kInferResponseFieldNumber, std::move(response));
  return frame;
}

}  // namespace

struct OpenStream::Request {
  Request(Core& core, Call& call) : inference(core, call) {}

  Inference inference;
  OpenRequest open{inference};
};

void OpenStream::Serve() {
  Listen();
  for (Runner& runner : runners_) runner.thread.join();
}

void OpenStream::Listen() {
  const Admission::Ear ear = [this] {
    const base::Interrupt interrupt([this] { return call_.IsCancelled(); });
    return Admission::Ear(core_.admission,
                          base::After(base::Clock::now(), core_.service.config().send_timeout));
  }();
  for (grpc::ByteBuffer buffer; Read(buffer); buffer.Clear()) {
    runners_.remove_if([](Runner& runner) {
      if (runner.done) runner.thread.join();
      return !runner.thread.joinable();
    });
    ++active_;
    Begin(buffer);
    last_active_ = base::Clock::now();
    --active_;
  }
}

bool OpenStream::Read(grpc::ByteBuffer& buffer) {
  return call_.Read(buffer, [this] {
    return core_.admission.closed() && active_ == 0 &&
           base::Clock::now() - last_active_.load() > kTimeToRead;
  });
}

void OpenStream::Begin(grpc::ByteBuffer& buffer) {
  auto request = std::make_shared<Request>(core_, call_);
  const std::optional<Failure> failure = request->inference.Attempt([&] {
    const IncomingFrame frame = request->inference.Open(buffer, OpenRequest::kBulkField);
    request->open.Identify(frame);
    request->inference.Admit();
    request->open.Stage(frame);
    std::list<Runner> fresh(1);
    fresh.front().thread =
        base::StartThread("tf-request", [this, request, &runner = fresh.front()]() mutable {
          Run(*request);
          request.reset();
          last_active_ = base::Clock::now();
          --active_;
          runner.done = true;
        });
    ++active_;
    runners_.splice(runners_.end(), fresh);
  });
  if (failure) Report(*request, *failure);
}

void OpenStream::Run(Request& request) {
  Inference& inference = request.inference;
  OpenRequest& open = request.open;
  const std::optional<Failure> failure = inference.Attempt([&] {
    inference.Send({});
    while (const std::optional<Message> message = inference.Next())
      inference.Write(InStream(open.Respond(open.Select(*message), false)));
    open.CheckComplete();
    if (open.wants_final_response()) inference.Write(InStream(open.Respond({}, true)));
  });
  if (failure) Report(request, *failure);
}

void OpenStream::Report(const Request& request, const Failure& failure) try {
  const std::string text =
      fmt::format("{}: {}", NameOf(failure.code()), base::Printable(failure.what()));
  call_.Write(InStream(request.open.Respond({}, true), text),
              base::After(base::Clock::now(), core_.service.config().send_timeout));
} catch (const Failure&) {
  return;  // There is nobody to tell.
}

}  // namespace tensorferry::gateway
