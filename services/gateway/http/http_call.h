#pragma once

#include <microhttpd.h>

#include <optional>
#include <string>
#include <vector>

#include "gateway/rpc/call.h"

namespace tensorferry::gateway {

// One HTTP request. Its body is the call's one message, and so is that of its response. While the
// call has neither asked for the body nor answered, its connection is suspended.
class HttpCall final : public Call {
 public:
  HttpCall(MHD_Connection* connection, std::string method, std::string path, CallList& list,
           Duration stall_timeout);

  struct Request {
    std::string method;
    std::string path;
    std::string content_encoding;
    std::string json_length;  // The header of the binary tensor extension.
  };
  const Request& request() const { return request_; }

  // These are for tasks. A body past the limit is refused, with these words for the limit.
  void LimitBody(std::uint64_t bytes, std::string named);
  // Throws Failure if the headers announce such a body.
  void CheckBodySize();
  // For a response that is not simply JSON with the status 200.
  void SetStatus(unsigned status);
  void SetJsonLength(std::uint64_t bytes);

  // These are for the server. It passes on each call of its access handler.
  MHD_Result OnAccess(std::string_view upload, bool closes_connection);
  void OnCompleted(bool ok);
  // The server is stopping, which it cannot with a connection suspended.
  void HangUp();

 private:
  void BeginRead(grpc::ByteBuffer& into) override;
  void BeginWrite(grpc::ByteBuffer& message, bool may_wait_for_more) override;
  void SendStatus(const grpc::Status& status) override;
  void CutOff() override;
  bool has_client_gone() const override;
  std::string client() const override { return client_; }

  MHD_Result TakeUpload(std::string_view upload);
  void DeliverBody();
  [[noreturn]] void RefuseSize();
  MHD_Result QueueResponse(bool closes_connection) TF_REQUIRES(mutex_);
  void Resume() TF_REQUIRES(mutex_);

  const Request request_;
  const std::string client_;
  const int socket_;
  const std::optional<std::uint64_t> content_length_;
  const bool awaits_continue_;
  std::atomic<std::uint64_t> body_limit_{0};
  std::string limit_name_;

  mutable base::Mutex mutex_;
  MHD_Connection* connection_ TF_GUARDED_BY(mutex_);  // Null once the request has completed.
  bool is_suspended_ TF_GUARDED_BY(mutex_) = false;
  bool is_past_headers_ TF_GUARDED_BY(mutex_) = false;
  bool is_hung_up_ TF_GUARDED_BY(mutex_) = false;
  grpc::ByteBuffer* reader_ TF_GUARDED_BY(mutex_) = nullptr;  // While the body is wanted.
  std::string body_ TF_GUARDED_BY(mutex_);
  std::uint64_t uploaded_ TF_GUARDED_BY(mutex_) = 0;

  unsigned status_ TF_GUARDED_BY(mutex_) = MHD_HTTP_OK;
  std::optional<std::uint64_t> json_length_ TF_GUARDED_BY(mutex_);
  std::optional<std::vector<grpc::Slice>> response_ TF_GUARDED_BY(mutex_);
  bool is_writing_ TF_GUARDED_BY(mutex_) = false;
  bool has_status_ TF_GUARDED_BY(mutex_) = false;
};

}  // namespace tensorferry::gateway
