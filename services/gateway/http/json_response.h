#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>

#include "gateway/http/json_request.h"
#include "gateway/open_request.h"

namespace tensorferry::gateway {

// With every field, and with 64-bit numbers as numbers. Protobuf's own JSON would quote those.
nlohmann::json ToJson(const google::protobuf::Message& message);

// The body of an inference's HTTP response: JSON, and then the outputs that go as bytes.
class JsonResponse {
 public:
  JsonResponse(OpenRequest::Response response, OutputForms forms)
      : response_(std::move(response)), forms_(std::move(forms)) {}

  // An upper limit for the outputs that go as JSON.
  std::uint64_t MostJsonBytes() const;
  // Throws Failure for an output that JSON cannot hold.
  void Encode();

  const RawResponse& body() const { return body_; }
  // Set if bytes follow the JSON.
  std::optional<std::uint64_t> json_length() const { return json_length_; }

 private:
  const OpenRequest::Response response_;
  const OutputForms forms_;
  RawResponse body_;
  std::optional<std::uint64_t> json_length_;
};

}  // namespace tensorferry::gateway
