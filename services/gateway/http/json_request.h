#pragma once

#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "gateway/rpc/raw_message.h"
#include "inference/inference.pb.h"

namespace tensorferry::gateway {

// Which outputs a client wants as bytes after the JSON.
struct OutputForms {
  bool IsBinary(const std::string& name) const;

  bool binary_by_default = false;
  std::map<std::string, bool> by_name;
};

// The body of an HTTP request: JSON, and perhaps the bytes of tensors after it. What is wrong with
// it throws InvalidArgument.
class JsonRequest {
 public:
  // Takes over the `body`. `json_length` is the header that says where the JSON ends, or empty.
  JsonRequest(grpc::ByteBuffer& body, const std::string& json_length);

  // An upper limit for the memory that Parse takes.
  std::uint64_t ParsedSize() const;
  // Fills in all but the model and the inputs' bytes.
  OutputForms Parse(inference::ModelInferRequest& request);
  // After that, each input's bytes, as gRPC would bring them.
  const std::vector<ByteRanges>& contents() const { return contents_; }

  // For other requests: whether the body is an object in which this key is true.
  bool Flag(const char* key) const;

 private:
  grpc::Slice body_;
  std::string_view json_;
  std::string_view binary_;
  std::deque<std::string> converted_;
  std::vector<ByteRanges> contents_;
};

}  // namespace tensorferry::gateway
