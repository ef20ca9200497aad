#pragma once

#include <grpcpp/generic/async_generic_service.h>

#include "gateway/rpc/call.h"

namespace tensorferry::gateway {

// Empty if the client sent none.
std::string HeaderOf(const grpc::ServerContextBase& context, std::string_view name);

class GrpcCall final : public Call, public grpc::ServerGenericBidiReactor {
 public:
  GrpcCall(grpc::CallbackServerContext& context, CallList& list, Duration stall_timeout);

 private:
  void BeginRead(grpc::ByteBuffer& into) override { StartRead(&into); }
  void BeginWrite(grpc::ByteBuffer& message, bool may_wait_for_more) override;
  void SendStatus(const grpc::Status& status) override { Finish(status); }
  void CutOff() override { context_.TryCancel(); }
  bool has_client_gone() const override { return context_.IsCancelled(); }
  std::string client() const override { return context_.peer(); }

  void OnReadDone(bool ok) override { NoteRead(ok); }
  void OnWriteDone(bool ok) override { NoteWritten(ok); }
  void OnCancel() override { NoteClientGone(); }
  void OnDone() override { NoteDone(); }

  grpc::CallbackServerContext& context_;  // It may be gone once the status has been sent.
};

}  // namespace tensorferry::gateway
