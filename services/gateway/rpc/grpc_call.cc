#include "gateway/rpc/grpc_call.h"

namespace tensorferry::gateway {
namespace {

base::Time DeadlineOf(const grpc::CallbackServerContext& context) {
  const auto deadline = context.deadline();
  if (deadline == std::chrono::system_clock::time_point::max()) return base::kNever;
  return base::After(base::Clock::now(), deadline - std::chrono::system_clock::now());
}

}  // namespace

std::string HeaderOf(const grpc::ServerContextBase& context, std::string_view name) {
  const auto found = context.client_metadata().find({name.data(), name.size()});
  return found == context.client_metadata().end()
             ? ""
             : std::string(found->second.begin(), found->second.end());
}

GrpcCall::GrpcCall(grpc::CallbackServerContext& context, CallList& list, Duration stall_timeout)
    : Call(list, stall_timeout,
           {HeaderOf(context, "authorization"), HeaderOf(context, "x-request-id"),
            HeaderOf(context, "traceparent")},
           DeadlineOf(context)),
      context_(context) {}

void GrpcCall::BeginWrite(grpc::ByteBuffer& message, bool may_wait_for_more) {
  grpc::WriteOptions options;
  if (may_wait_for_more) options.set_buffer_hint();
  StartWrite(&message, options);
}

}  // namespace tensorferry::gateway
