// Tensorferry's own gRPC service, which carries tensors in chunks.

#include <fmt/core.h>

#include "base/text.h"
#include "gateway/inference.h"
#include "gateway/rpc/services.h"
#include "protocol/limits.h"
#include "tensorferry/gateway/v1/gateway.pb.h"

namespace tensorferry::gateway {
namespace {

constexpr int kChunkField = v1::InferRequest::kChunkFieldNumber;

protocol::Layout LayoutOf(const v1::Header& header) {
  protocol::Layout layout(header.tensors_size());
  for (const v1::Tensor& tensor : header.tensors()) {
    if (tensor.dtype_code() > UINT8_MAX || tensor.dtype_bits() > UINT8_MAX ||
        tensor.dtype_lanes() > UINT16_MAX) {
      throw InvalidArgument(
          fmt::format("tensor {}: its dtype is not one of DLPack's", base::Quote(tensor.name())));
    }
    layout.Add(tensor.name(),
               {static_cast<std::uint8_t>(tensor.dtype_code()),
                static_cast<std::uint8_t>(tensor.dtype_bits()),
                static_cast<std::uint16_t>(std::max(tensor.dtype_lanes(), 1U))},
               {tensor.shape().data(), static_cast<std::size_t>(tensor.shape_size())});
  }
  return layout;
}

// If the chunk field comes twice, the last counts, as in protobuf.
void AppendChunk(const RawRequest& raw, Inputs& inputs) {
  if (raw.bulk().empty()) return;
  for (const std::string_view part : raw.bulk().back().parts) inputs.Append(part);
}

void WriteChunks(Call& call, const Message& message) {
  const std::vector<Tensor> tensors = message.tensors();
  v1::InferResponse response;
  response.mutable_header()->set_meta(message.meta());
  response.mutable_header()->set_stage(message.stage());
  for (const Tensor& tensor : tensors) {
    v1::Tensor& out = *response.mutable_header()->add_tensors();
    out.set_name(std::string(tensor.name()));
    out.set_dtype_code(tensor.dtype().code);
    out.set_dtype_bits(tensor.dtype().bits);
    out.set_dtype_lanes(tensor.dtype().lanes);
    out.mutable_shape()->Add(tensor.shape().begin(), tensor.shape().end());
  }
  RawResponse raw(response);
  RawResponse chunk;
  const auto flush = [&] {
    raw.AppendField(v1::InferResponse::kChunkFieldNumber, std::exchange(chunk, {}));
    call.Write(std::exchange(raw, {}));
  };
  for (const Tensor& tensor : tensors) {
    for (std::span<const std::byte> left = tensor.bytes(); !left.empty();) {
      if (chunk.size() == protocol::kChunkBytes) flush();
      const std::size_t count = std::min(left.size(), protocol::kChunkBytes - chunk.size());
      chunk.Append(tensor, left.first(count));
      left = left.subspan(count);
    }
  }
  flush();
}

class ChunkedInference final : public Inference {
 public:
  using Inference::Inference;

 private:
  void Begin() override {
    Admit();
    ReadFirst([this](grpc::ByteBuffer& buffer) { TakeHeader(buffer); });
  }

  void ReadNext() {
    Read([this](grpc::ByteBuffer* buffer) {
      if (buffer == nullptr) return Submit(std::move(meta_), nullptr);
      // A chunk of the usual size is copied sooner than another thread wakes.
      const bool is_usual = buffer->Length() <= 2 * protocol::kChunkBytes;
      if (!is_usual) ChargeForParse(buffer->Length());
      if (!expects_bytes()) return TakeHeader(*buffer);
      message_.Swap(buffer);
      Work(
          is_usual ? 0 : message_.Length(), [this] { TakeChunk(); }, [this] { AfterChunk(); });
    });
  }

  void TakeHeader(grpc::ByteBuffer& buffer) {
    message_.Swap(&buffer);
    const auto fill = [this] {
      AppendChunk(*raw_, inputs());
      raw_.reset();
    };
    const auto go_on = [this] {
      raw_.reset();
      EndParse();
      EndRead();
      AfterChunk();
    };
    Work(
        message_.Length(), [this] { ReadHeader(); },
        [this, fill, go_on] { expects_bytes() ? Allocate(fill, go_on) : go_on(); });
  }

  void ReadHeader() {
    v1::InferRequest request;
    Parse(raw_.emplace(Open(message_, kChunkField)), request);
    if (!std::exchange(is_described_, true)) {
      streams_ = request.streams_input();
      Describe({request.pipeline(), request.request_id(), request.parameters(), request.session(),
                request.priority(), std::nullopt, streams_});
    }
    if (streams_ && !request.has_header()) {
      if (!raw_->bulk().empty() && raw_->bulk().back().size != 0)
        throw InvalidArgument("a chunk has come with no header before it");
      return;
    }
    Expect(LayoutOf(request.header()));
    meta_ = request.header().meta();
  }

  void TakeChunk() {
    const RawRequest raw = Open(message_, kChunkField);
    if (raw.rest_size() != 0) {
      v1::InferRequest later;
      Parse(raw, later);
      if (later.has_header()) {
        throw InvalidArgument(
            streams_ ? "a header has come before the bytes of the one before it"
                     : "without streams_input a call has one header, in its first request");
      }
    }
    EndParse();
    AppendChunk(raw, inputs());
  }

  void AfterChunk() {
    if (!streams_ || (expects_bytes() && !inputs().is_whole())) return ReadNext();
    Submit(std::exchange(meta_, {}), [this] { ReadNext(); });
  }

  void OnOutput(const Message& message) override { WriteChunks(call(), message); }

  grpc::ByteBuffer message_;
  std::optional<RawRequest> raw_;
  bool is_described_ = false;
  bool streams_ = false;
  std::string meta_;
};

}  // namespace

void ServeInfer(GatewayState& gateway, const std::shared_ptr<Call>& call) {
  std::make_shared<ChunkedInference>(gateway, call)->Run();
}

}  // namespace tensorferry::gateway
