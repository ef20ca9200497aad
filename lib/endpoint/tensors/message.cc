// Message, Tensor and Buffer.

#include "tensorferry/message.h"

#include <fmt/core.h>

#include <cstring>
#include <map>
#include <optional>
#include <vector>

#include "base/fork.h"
#include "base/text.h"
#include "device/device_segment.h"
#include "endpoint/access.h"
#include "endpoint/tensors/views.h"
#include "memory/sizes.h"

namespace tensorferry {
namespace internal {
namespace {

// The body of every Message.
class OpenedBody : public MessageBody {
 public:
  explicit OpenedBody(MessageBody body) : MessageBody(std::move(body)) {
    if (payload.kind == protocol::MemoryKind::kHeap) return;  // A child inherits that anyway.
    if (payload.kind == protocol::MemoryKind::kDevice) return;
    using Kind = memory::Inheritable::Kind;
    inheritable_.emplace(writable ? Kind::kWritable : Kind::kReadOnly,
                         [this] { return TensorRanges(); });
  }

  // Of the run that the tensor lies in. Made at the first call, so that a message that is only
  // copied from costs nothing more.
  std::shared_ptr<const memory::PrivateView> PrivateView(std::string_view tensor) const {
    const protocol::Payload runs = payload.runs();
    const protocol::Layout& layout = header->layout;
    const std::size_t index = payload.RunIndex(layout[layout.Find(tensor).value()].offset);
    if (const base::ForkGuard guard; index < private_views_.size() && private_views_[index])
      return private_views_[index];
    const std::span run(runs[index].data, runs[index].size);
    const auto made = std::make_shared<const memory::PrivateView>(
        run, runs.size() == 1 ? TensorRanges() : memory::ByteRanges{run}, payload.keep);
    const base::ForkGuard guard;
    private_views_.resize(runs.size());
    if (!private_views_[index]) private_views_[index] = made;
    return private_views_[index];
  }

  // For a payload on a GPU: `address`, which lies in that tensor, in the tensor's copy on the host.
  // Null if there is none yet, unless `make` is set. From then on the copy is the tensor.
  std::byte* OnHost(std::string_view tensor, const std::byte* address, bool make) const {
    const protocol::Layout::Item item = header->layout[header->layout.Find(tensor).value()];
    const std::pair place(item.offset, item.nbytes);
    const std::byte* const start = payload.At(item.offset);
    if (const base::ForkGuard guard; host_copies_.contains(place))
      return host_copies_.at(place).data + (address - start);
    if (!make) return nullptr;
    const auto segment = device::DeviceSegment::Containing(start);
    if (!segment) throw Closed("this tensor is in GPU memory that belongs to the parent process");
    protocol::Region copy = protocol::Region::OnHeap(item.nbytes);
    segment->Download(start, {copy.data, copy.size});
    const base::ForkGuard guard;
    return host_copies_.try_emplace(place, std::move(copy)).first->second.data + (address - start);
  }

 private:
  // A selection from a ticket may be a small part of its payload.
  memory::ByteRanges TensorRanges() const {
    memory::ByteRanges ranges;
    const protocol::Layout& layout = header->layout;
    std::uint64_t end = 0;
    for (std::size_t i = 0; i < layout.size(); ++i) {
      const protocol::Layout::Item item = layout[i];
      if (item.nbytes == 0 || item.offset + item.nbytes <= end) continue;
      if (payload.runs()[payload.RunIndex(item.offset)].origin == protocol::Origin::kCaller)
        continue;
      std::byte* const data = payload.At(item.offset);
      if (ranges.empty() || item.offset >= end + memory::PageSize() || payload.joined != nullptr)
        ranges.emplace_back(data, 0);
      end = item.offset + item.nbytes;
      ranges.back() = {ranges.back().data(), data + item.nbytes};
    }
    return ranges;
  }

  // Guarded by base::ForkGuard, which a forked child never finds locked.
  mutable std::vector<std::shared_ptr<const memory::PrivateView>> private_views_;
  mutable std::map<std::pair<std::uint64_t, std::uint64_t>, protocol::Region> host_copies_;
  std::optional<memory::Inheritable> inheritable_;
};

}  // namespace

HostView ViewOf(const Tensor& tensor) {
  auto* const data = const_cast<std::byte*>(tensor.bytes().data());
  if (tensor.writable() || tensor.nbytes() == 0)
    return {data, tensor.writable(), Access::BodyOf(tensor)};
  auto view = std::static_pointer_cast<const OpenedBody>(Access::BodyOf(tensor))
                  ->PrivateView(tensor.name());
  std::byte* const translated = view->Translate(data);
  return {translated, false, std::move(view)};
}

HostView ViewOf(const Buffer& buffer) { return Access::StateOf(buffer).View(); }

bool IsWritable(const Buffer& buffer) { return !Access::StateOf(buffer).sent(); }

Message Access::MakeMessage(MessageBody body) {
  Message message;
  message.body_ = std::make_shared<OpenedBody>(std::move(body));
  return message;
}

Tensor Access::MakeTensor(std::shared_ptr<const MessageBody> body, std::size_t index) {
  if (body->origin && !body->origin->joined.empty()) return body->origin->joined[index];
  const protocol::Layout::Item item = body->header->layout[index];
  Tensor tensor;
  tensor.name_ = item.name;
  tensor.dtype_ = item.dtype;
  tensor.shape_ = item.shape;
  tensor.bytes_ = {body->payload.At(item.offset), item.nbytes};
  tensor.on_gpu_ = body->payload.kind == protocol::MemoryKind::kDevice;
  tensor.body_ = std::move(body);
  return tensor;
}

const std::byte* Access::SourceFor(const Tensor& tensor, const TensorOut& out) {
  const std::byte* const address = tensor.bytes_.data();
  if (!tensor.on_gpu_ || !out.device || tensor.nbytes() == 0 ||
      static_cast<const OpenedBody&>(*tensor.body_).OnHost(tensor.name_, address, false) !=
          nullptr) {
    return tensor.bytes().data();
  }
  const auto segment = device::DeviceSegment::Containing(address);
  return segment && segment->AllowReads(out.device->ordinal) ? address : tensor.bytes().data();
}

Buffer Access::MakeBuffer(std::shared_ptr<BufferState> state) {
  Buffer buffer;
  buffer.state_ = std::move(state);
  return buffer;
}

}  // namespace internal

const Peer& Message::sender() const { return *body_->sender; }
const std::string& Message::request_id() const { return body_->header->request_id; }
const std::string& Message::key() const { return body_->header->key; }
const std::string& Message::meta() const { return body_->header->meta; }
const std::string& Message::stage() const {
  static const std::string kNone;
  return body_->origin ? body_->origin->stage : kNone;
}
Path Message::path() const { return body_->path; }
std::size_t Message::size() const { return body_->header->layout.size(); }
std::uint64_t Message::nbytes() const { return body_->header->layout.nbytes(); }

bool Message::contains(std::string_view name) const {
  return body_->header->layout.Find(name).has_value();
}

Tensor Message::operator[](std::string_view name) const {
  const auto index = body_->header->layout.Find(name);
  if (!index) {
    throw InvalidArgument(fmt::format("{} from {} has no tensor {}", body_->header->Describe(),
                                      base::Quote(sender().name), base::Quote(name)));
  }
  return at(*index);
}

Tensor Message::at(std::size_t index) const {
  if (index >= size())
    throw InvalidArgument(fmt::format("there is no tensor {} in a message of {}", index, size()));
  return internal::Access::MakeTensor(body_, index);
}

std::vector<Tensor> Message::tensors() const {
  std::vector<Tensor> all;
  all.reserve(size());
  for (std::size_t i = 0; i < size(); ++i) all.push_back(at(i));
  return all;
}

std::span<std::byte> Tensor::HostBytes() const {
  if (bytes_.empty()) return {};
  return {static_cast<const internal::OpenedBody&>(*body_).OnHost(name_, bytes_.data(), true),
          bytes_.size()};
}

bool Tensor::writable() const { return body_->writable; }

std::span<std::byte> Tensor::mutable_bytes() const {
  if (writable()) return on_gpu_ ? HostBytes() : bytes_;
  throw InvalidArgument(fmt::format(
      "tensor {} is shared with other receivers, so copy it to change it", base::Quote(name_)));
}

Tensor Tensor::Slice(std::int64_t begin, std::int64_t end) const {
  protocol::RowRange rows = protocol::Rows({name_, dtype_, shape()}, begin, end);
  Tensor slice = *this;
  slice.sliced_shape_ = std::move(rows.shape);
  slice.bytes_ = bytes_.subspan(rows.offset, rows.nbytes);
  return slice;
}

void Tensor::CopyTo(std::span<std::byte> out) const {
  if (out.size() != nbytes()) {
    throw InvalidArgument(fmt::format("tensor {} has {} bytes, and the target {}",
                                      base::Quote(name_), nbytes(), out.size()));
  }
  if (!out.empty()) std::memmove(out.data(), data(), out.size());
}

TensorRef Tensor::Ref() const {
  return {.name = std::string(name_),
          .data = data(),
          .dtype = dtype_,
          .shape = {shape().begin(), shape().end()},
          .owner = body_};
}

DType Buffer::dtype() const { return state_->dtype; }
std::span<const std::int64_t> Buffer::shape() const { return state_->shape; }

std::span<std::byte> Buffer::bytes() const {
  return state_->slot ? std::span(state_->Data(), state_->slot->size) : std::span<std::byte>();
}

TensorRef Buffer::Ref(std::string name) const {
  return {.name = std::move(name),
          .data = data(),
          .dtype = dtype(),
          .shape = state_->shape,
          .buffer = state_};
}

}  // namespace tensorferry
