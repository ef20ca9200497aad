// Our own call, with tensors in chunks.

#include <fmt/core.h>

#include "base/text.h"
#include "gateway/inference.h"
#include "gateway/services.h"
#include "protocol/limits.h"
#include "tensorferry/gateway/v1/gateway.grpc.pb.h"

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

// Of a field that comes twice, protobuf keeps the last.
void AppendChunk(const IncomingFrame& frame, Inputs& inputs) {
  if (frame.bulk().empty()) return;
  for (const std::string_view part : frame.bulk().back().parts) inputs.Append(part);
}

void ReadChunks(Inference& inference) {
  v1::InferRequest first;
  Inputs& inputs = [&]() -> Inputs& {
    const IncomingFrame frame = inference.ReadFirst(kChunkField);
    inference.Parse(frame, first);
    inference.Describe(first.pipeline(), first.request_id(), first.parameters());
    Inputs& expected = inference.Expect(LayoutOf(first.header()));
    AppendChunk(frame, expected);
    return expected;
  }();
  inference.EndRead();
  while (const std::optional<IncomingFrame> frame = inference.Read(kChunkField)) {
    v1::InferRequest later;
    inference.Parse(*frame, later);
    if (later.has_header()) throw InvalidArgument("a call has one header, in its first request");
    AppendChunk(*frame, inputs);
  }
  inference.Send(first.header().meta());
}

void WriteChunks(Inference& inference, const Message& message) {
  const std::vector<Tensor> tensors = message.tensors();
  v1::InferResponse response;
  response.mutable_header()->set_meta(message.meta());
  for (const Tensor& tensor : tensors) {
    v1::Tensor& out = *response.mutable_header()->add_tensors();
    out.set_name(std::string(tensor.name()));
    out.set_dtype_code(tensor.dtype().code);
    out.set_dtype_bits(tensor.dtype().bits);
    out.set_dtype_lanes(tensor.dtype().lanes);
    out.mutable_shape()->Add(tensor.shape().begin(), tensor.shape().end());
  }
  OutgoingFrame frame(response);
  OutgoingFrame chunk;
  const auto flush = [&] {
    frame.AppendField(v1::InferResponse::kChunkFieldNumber, std::exchange(chunk, {}));
    inference.Write(std::exchange(frame, {}));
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

class ChunkedService final : public RawService<v1::GatewayService, v1::InferRequest> {
 public:
  explicit ChunkedService(Core& core) {
    ServeRaw("Infer", [&core](grpc::ServerContext& context, RawStream& stream) {
      return ServeOne(core, context, stream, [](Inference& inference) {
        ReadChunks(inference);
        while (const std::optional<Message> message = inference.Next())
          WriteChunks(inference, *message);
      });
    });
  }
};

}  // namespace

std::unique_ptr<grpc::Service> MakeChunkedService(Core& core) {
  return std::make_unique<ChunkedService>(core);
}

}  // namespace tensorferry::gateway
