#pragma once

#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/method_handler.h>
#include <grpcpp/support/sync_stream.h>

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "base/clock.h"
#include "gateway/frames.h"
#include "pipeline/status.h"

namespace tensorferry::gateway {

using RawStream = grpc::ServerReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

grpc::Status ToStatus(const pipeline::Failure& failure);
// Empty if the client sent none.
std::string HeaderOf(const grpc::ServerContext& context, std::string_view name);

// gRPC's reads and writes wait for as long as a client likes. This cancels calls that overstay.
class Watchdog {
 public:
  class Watch {
   public:
    // `overdue` runs on the thread that sweeps.
    Watch(Watchdog& watchdog, grpc::ServerContext& context, std::function<bool()> overdue);
    ~Watch();
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;

   private:
    friend class Watchdog;
    Watchdog& watchdog_;
    grpc::ServerContext& context_;
  };

  void Sweep();

 private:
  std::mutex mutex_;
  std::map<Watch*, std::function<bool()>> watches_;
};

// A call that carries tensors. One thread may read while any number write.
class Call {
 public:
  Call(Watchdog& watchdog, grpc::ServerContext& context, RawStream& stream)
      : watchdog_(watchdog), context_(context), stream_(stream) {}

  const grpc::ServerContext& context() const { return context_; }
  // The client's, or `most` from now if that is sooner.
  base::Time Deadline(Duration most) const;
  bool IsCancelled();

  // False once the client has closed its side, or gone.
  bool Read(grpc::ByteBuffer& buffer, std::function<bool()> overdue);
  // Throws Failure if the client has gone.
  void Write(const OutgoingFrame& frame, base::Time deadline);

 private:
  Watchdog& watchdog_;
  grpc::ServerContext& context_;
  RawStream& stream_;
  std::mutex asking_;
  std::mutex writing_;
};

// A generated service whose calls that carry tensors are served as streams of unparsed messages.
// For a unary call that also means that it can be refused before its message is read.
template <typename Generated, typename Request>
class RawService : public Generated::Service {
 protected:
  void ServeRaw(const std::string& method,
                std::function<grpc::Status(grpc::ServerContext&, RawStream&)> serve) {
    const int index = Request::descriptor()->file()->service(0)->FindMethodByName(method)->index();
    this->MarkMethodStreamed(
        index,
        new grpc::internal::BidiStreamingHandler<RawService, grpc::ByteBuffer, grpc::ByteBuffer>(
            [serve = std::move(serve)](RawService*, grpc::ServerContext* context,
                                       RawStream* stream) { return serve(*context, *stream); },
            this));
  }
};

}  // namespace tensorferry::gateway
