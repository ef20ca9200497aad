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

RawResponse InStream(RawResponse response, const std::string& error = {}) {
  ModelStreamInferResponse wrapper;
  wrapper.set_error_message(error);
  RawResponse raw(wrapper);
  raw.AppendField(ModelStreamInferResponse::kInferResponseFieldNumber, std::move(response));
  return raw;
}

}  // namespace

struct OpenStream::Request {
  Request(GatewayState& gateway, Call& call) : inference(gateway, call) {}

  Inference inference;
  OpenRequest open{inference};
};

void OpenStream::Serve() {
  ReadRequests();
  for (RequestThread& entry : threads_) entry.thread.join();
}

void OpenStream::ReadRequests() {
  const Admission::StreamReservation reservation = [this] {
    const base::Interrupt interrupt([this] { return call_.IsCancelled(); });
    return Admission::StreamReservation(
        gateway_.admission,
        base::After(base::Clock::now(), gateway_.service.config().send_timeout));
  }();
  for (grpc::ByteBuffer buffer; Read(buffer); buffer.Clear()) {
    threads_.remove_if([](RequestThread& entry) {
      if (entry.done) entry.thread.join();
      return !entry.thread.joinable();
    });
    ++active_;
    Begin(buffer);
    last_active_ = base::Clock::now();
    --active_;
  }
}

bool OpenStream::Read(grpc::ByteBuffer& buffer) {
  return call_.Read(buffer, [this] {
    return gateway_.admission.closed() && active_ == 0 &&
           base::Clock::now() - last_active_.load() > kTimeToRead;
  });
}

void OpenStream::Begin(grpc::ByteBuffer& buffer) {
  auto request = std::make_shared<Request>(gateway_, call_);
  const std::optional<Failure> failure = request->inference.Attempt([&] {
    const RawRequest raw = request->inference.Open(buffer, OpenRequest::kBulkField);
    request->open.Identify(raw);
    request->inference.Admit();
    request->open.LoadInputs(raw);
    std::list<RequestThread> fresh(1);
    fresh.front().thread =
        base::StartThread("tf-request", [this, request, &entry = fresh.front()]() mutable {
          Run(*request);
          request.reset();
          last_active_ = base::Clock::now();
          --active_;
          entry.done = true;
        });
    ++active_;
    threads_.splice(threads_.end(), fresh);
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
              base::After(base::Clock::now(), gateway_.service.config().send_timeout));
} catch (const Failure&) {
  return;  // There is nobody to tell.
}

}  // namespace tensorferry::gateway
