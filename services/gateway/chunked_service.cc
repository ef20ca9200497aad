// Tensorferry's own gRPC service, which carries tensors in chunks.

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

// If the chunk field comes twice, the last counts, as in protobuf.
void AppendChunk(const RawRequest& raw, Inputs& inputs) {
  if (raw.bulk().empty()) return;
  for (const std::string_view part : raw.bulk().back().parts) inputs.Append(part);
}

void ReadChunks(Inference& inference) {
  v1::InferRequest first;
  Inputs& inputs = [&]() -> Inputs& {
    const RawRequest raw = inference.ReadFirst(kChunkField);
    inference.Parse(raw, first);
    inference.Describe(first.pipeline(), first.request_id(), first.parameters());
    Inputs& expected = inference.Expect(LayoutOf(first.header()));
    AppendChunk(raw, expected);
    return expected;
  }();
  inference.EndRead();
  while (const std::optional<RawRequest> raw = inference.Read(kChunkField)) {
    v1::InferRequest later;
    inference.Parse(*raw, later);
    if (later.has_header()) throw InvalidArgument("a call has one header, in its first request");
    AppendChunk(*raw, inputs);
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
  RawResponse raw(response);
  RawResponse chunk;
  const auto flush = [&] {
    raw.AppendField(v1::InferResponse::kChunkFieldNumber, std::exchange(chunk, {}));
    inference.Write(std::exchange(raw, {}));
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

grpc::Status ServeInfer(GatewayState& gateway, Call& call) {
  return ServeOne(gateway, call, [](Inference& inference) {
    ReadChunks(inference);
    while (const std::optional<Message> message = inference.Next())
      WriteChunks(inference, *message);
  });
}

}  // namespace

RpcService AddChunkedService(grpc::ServerBuilder& builder) {
  using Service = v1::GatewayService::WithRawMethod_Infer<v1::GatewayService::Service>;
  auto service = std::make_unique<Service>();
  builder.RegisterService(service.get());
  RawMethod infer{std::bind_front(&Service::RequestInfer, service.get()), ServeInfer};
  return {std::move(service), std::move(infer)};
}

}  // namespace tensorferry::gateway
