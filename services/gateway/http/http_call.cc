#include "gateway/http/http_call.h"

#include <fmt/core.h>
#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <nlohmann/json.hpp>
#include <utility>

namespace tensorferry::gateway {
namespace {

constexpr const char* kJsonLengthHeader = "Inference-Header-Content-Length";
// Most clients read no response until they have sent their body. So that they see why it is
// refused, this much past the limit is read and dropped.
constexpr std::uint64_t kMostDropped = 64 * kMiB;

std::string HttpHeader(MHD_Connection* connection, const char* name) {
  const char* const value = MHD_lookup_connection_value(connection, MHD_HEADER_KIND, name);
  return value != nullptr ? value : "";
}

// libmicrohttpd has checked it. Unset for a body in chunks.
std::optional<std::uint64_t> ContentLength(MHD_Connection* connection) {
  if (!HttpHeader(connection, "Transfer-Encoding").empty()) return std::nullopt;
  return std::strtoull(HttpHeader(connection, "Content-Length").c_str(), nullptr, 10);
}

std::string ClientHost(MHD_Connection* connection) {
  std::array<char, NI_MAXHOST> host{};
  ::getnameinfo(
      MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CLIENT_ADDRESS)->client_addr,
      sizeof(sockaddr_storage), host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return host.data();
}

unsigned HttpStatusOf(grpc::StatusCode code) {
  switch (code) {
    case grpc::INVALID_ARGUMENT:
    case grpc::FAILED_PRECONDITION:
      return MHD_HTTP_BAD_REQUEST;
    case grpc::UNAUTHENTICATED:
      return MHD_HTTP_UNAUTHORIZED;
    case grpc::NOT_FOUND:
      return MHD_HTTP_NOT_FOUND;
    case grpc::RESOURCE_EXHAUSTED:
      return MHD_HTTP_TOO_MANY_REQUESTS;
    case grpc::UNIMPLEMENTED:
      return MHD_HTTP_NOT_IMPLEMENTED;
    case grpc::UNAVAILABLE:
      return MHD_HTTP_SERVICE_UNAVAILABLE;
    case grpc::DEADLINE_EXCEEDED:
      return MHD_HTTP_GATEWAY_TIMEOUT;
    default:
      return MHD_HTTP_INTERNAL_SERVER_ERROR;
  }
}

}  // namespace

HttpCall::HttpCall(MHD_Connection* connection, std::string method, std::string path, CallList& list,
                   Duration stall_timeout)
    : Call(list, stall_timeout,
           {HttpHeader(connection, "Authorization"), HttpHeader(connection, "X-Request-Id"),
            HttpHeader(connection, "Traceparent")},
           base::kNever),
      request_{std::move(method), std::move(path), HttpHeader(connection, "Content-Encoding"),
               HttpHeader(connection, kJsonLengthHeader)},
      client_(ClientHost(connection)),
      socket_(MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd),
      content_length_(ContentLength(connection)),
      awaits_continue_(!HttpHeader(connection, "Expect").empty()),
      connection_(connection) {}

void HttpCall::LimitBody(std::uint64_t bytes, std::string named) {
  body_limit_ = bytes;
  limit_name_ = std::move(named);
}

void HttpCall::CheckBodySize() {
  if (content_length_ > body_limit_.load()) RefuseSize();
}

void HttpCall::RefuseSize() {
  SetStatus(MHD_HTTP_CONTENT_TOO_LARGE);
  throw pipeline::Failure(pipeline::Code::kResourceExhausted,
                          "the request's body is over " + limit_name_);
}

void HttpCall::SetStatus(unsigned status) {
  const base::MutexLock lock(mutex_);
  if (!response_) status_ = status;
}

void HttpCall::SetJsonLength(std::uint64_t bytes) {
  const base::MutexLock lock(mutex_);
  json_length_ = bytes;
}

void HttpCall::BeginRead(grpc::ByteBuffer& into) {
  const base::MutexLock lock(mutex_);
  reader_ = &into;
  body_.reserve(content_length_.value_or(body_limit_));  // Pages are taken only as they fill.
  Resume();
}

void HttpCall::BeginWrite(grpc::ByteBuffer& message, bool /*may_wait_for_more*/) {
  const base::MutexLock lock(mutex_);
  std::ignore = message.Dump(&response_.emplace());
  is_writing_ = true;
  Resume();
}

void HttpCall::SendStatus(const grpc::Status& status) {
  base::MutexLock lock(mutex_);
  has_status_ = true;
  reader_ = nullptr;
  std::string().swap(body_);
  if (!response_) {
    if (status_ == MHD_HTTP_OK) status_ = HttpStatusOf(status.error_code());
    json_length_.reset();
    response_ = {grpc::Slice(nlohmann::json{{"error", status.error_message()}}.dump())};
  }
  Resume();
  const bool has_completed = connection_ == nullptr;
  lock.unlock();
  if (has_completed) NoteDone();
}

void HttpCall::CutOff() {
  const base::MutexLock lock(mutex_);
  if (connection_ != nullptr) ::shutdown(socket_, SHUT_RDWR);
}

// libmicrohttpd does not watch a connection that is suspended.
bool HttpCall::has_client_gone() const {
  const base::MutexLock lock(mutex_);
  pollfd watched{socket_, POLLRDHUP, 0};
  return is_suspended_ && ::poll(&watched, 1, 0) == 1;
}

void HttpCall::Resume() {
  if (std::exchange(is_suspended_, false)) MHD_resume_connection(connection_);
}

void HttpCall::HangUp() {
  const base::MutexLock lock(mutex_);
  is_hung_up_ = true;
  Resume();
}

// The handler runs once for the headers, for each piece of the body, and once at its end. The first
// and the last of these are repeated after a suspension, and only they may answer.
MHD_Result HttpCall::OnAccess(std::string_view upload, bool closes_connection) {
  if (!upload.empty()) return TakeUpload(upload);
  DeliverBody();
  const base::MutexLock lock(mutex_);
  if (is_hung_up_) return MHD_NO;
  if (!reader_ && !response_) {
    is_suspended_ = true;
    MHD_suspend_connection(connection_);
    return MHD_YES;
  }
  const bool skips_body =
      response_ && (awaits_continue_ || content_length_ > body_limit_ + kMostDropped);
  return std::exchange(is_past_headers_, true) || skips_body ? QueueResponse(closes_connection)
                                                             : MHD_YES;
}

MHD_Result HttpCall::TakeUpload(std::string_view upload) {
  base::MutexLock lock(mutex_);
  uploaded_ += upload.size();
  if (reader_ == nullptr) return uploaded_ > body_limit_ + kMostDropped ? MHD_NO : MHD_YES;
  if (uploaded_ <= body_limit_) {
    body_ += upload;
    return MHD_YES;
  }
  reader_ = nullptr;
  lock.unlock();
  Post([this] { RefuseSize(); });
  return MHD_YES;
}

void HttpCall::DeliverBody() {
  base::MutexLock lock(mutex_);
  if (!is_past_headers_ || reader_ == nullptr) return;
  const grpc::Slice whole = SliceOf(std::move(body_));
  grpc::ByteBuffer body(&whole, 1);
  std::exchange(reader_, nullptr)->Swap(&body);
  lock.unlock();
  NoteRead(true);
}

MHD_Result HttpCall::QueueResponse(bool closes_connection) {
  std::vector<MHD_IoVec> parts;
  for (const grpc::Slice& slice : response_.value()) parts.push_back({slice.begin(), slice.size()});
  const std::unique_ptr<MHD_Response, void (*)(MHD_Response*)> response(
      MHD_create_response_from_iovec(parts.data(), parts.size(), nullptr, nullptr),
      MHD_destroy_response);
  if (!response) return MHD_NO;
  const auto add = [&](const char* name, const std::string& value) {
    MHD_add_response_header(response.get(), name, value.c_str());
  };
  add("Content-Type", json_length_ ? "application/octet-stream" : "application/json");
  if (json_length_) add(kJsonLengthHeader, std::to_string(*json_length_));
  if (status_ == MHD_HTTP_UNAUTHORIZED) add("WWW-Authenticate", "Bearer");
  if (closes_connection) add("Connection", "close");
  return MHD_queue_response(connection_, status_, response.get());
}

void HttpCall::OnCompleted(bool ok) {
  base::MutexLock lock(mutex_);
  connection_ = nullptr;
  response_.emplace();
  const bool has_status = has_status_;
  const bool is_written = is_writing_ && ok;
  lock.unlock();
  if (has_status) return NoteDone();
  is_written ? NoteWritten(true) : NoteClientGone();
}

}  // namespace tensorferry::gateway
