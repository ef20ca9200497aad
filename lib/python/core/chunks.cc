// Tensors as plain host bytes: the chunks of the gateway's call for tensorferry.client, and arrays
// for Pipe.

#include <nanobind/stl/vector.h>

#include <cstring>
#include <new>

#include "core/convert.h"
#include "core/gil.h"
#include "core/ndarrays.h"
#include "core/tensor_arguments.h"
#include "device/geometry.h"
#include "endpoint/access.h"
#include "tensorferry/copy.h"

namespace tensorferry::python {
namespace {

protocol::Region Allocate(std::uint64_t size) {
  constexpr std::align_val_t kAlignment{256};
  const std::shared_ptr<void> keep(::operator new(size, kAlignment),
                                   [](void* data) { ::operator delete(data, kAlignment); });
  return {keep, static_cast<std::byte*>(keep.get()), size};
}

// Copies on the caller's thread and stream. Afterwards `source` describes the copy, and owns it.
void CopyToDenseHostMemory(TensorRef& source) {
  const std::vector<std::int64_t> shape = device::View::Of(source).PackedShape();
  const protocol::Region copy = Allocate(ByteSize(source.dtype, shape));
  WithoutGil([&] {
    CopyTensor(source,
               {.data = copy.data, .dtype = source.dtype, .shape = shape, .owner = copy.keep})
        .Wait();
  });
  source = {.name = source.name,
            .data = copy.data,
            .dtype = source.dtype,
            .shape = shape,
            .owner = copy.keep};
}

// Returns an array for reading a torch tensor's elements. Only a GPU's tensor is copied.
nb::object HostElements(nb::handle name, nb::handle tensor) {
  struct Elements {
    TensorArguments arguments{Py_None};
    TensorRef source;
  };
  auto elements = std::make_unique<Elements>();
  elements->source = elements->arguments.Source(Text(name, "a name"), tensor);
  if (elements->source.device) CopyToDenseHostMemory(elements->source);
  const nb::capsule owner(elements.get(),
                          [](void* done) noexcept { delete static_cast<Elements*>(done); });
  return MakeOpaqueNdarray(elements.release()->source, owner);
}

class Chunker {
 public:
  // Tensors that are not dense host memory are copied now, on the caller's thread and stream.
  explicit Chunker(nb::handle tensors)
      : sources_(arguments_.Sources(tensors)), layout_(sources_.size()) {
    for (TensorRef& source : sources_) {
      const device::View view = device::View::Of(source);
      view.CheckAsSource();
      layout_.Add(source.name, source.dtype, view.PackedShape());
      if (source.device || !view.IsDense()) CopyToDenseHostMemory(source);
    }
    left_ = layout_.nbytes();
  }

  nb::list Header() const {
    nb::list header;
    for (std::size_t i = 0; i < layout_.size(); ++i) {
      const protocol::Layout::Item item = layout_[i];
      header.append(nb::make_tuple(
          ToBytes(item.name), nb::make_tuple(item.dtype.code, item.dtype.bits, item.dtype.lanes),
          ToTuple(item.shape)));
    }
    return header;
  }

  // Returns the next chunk, which is empty once every byte has been read.
  nb::object Read(std::uint64_t most) {
    const std::uint64_t size = std::min(most, left_);
    nb::object chunk = Checked(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size)));
    cursor_.Advance(
        layout_, size,
        [&](std::size_t index, std::uint64_t within, std::uint64_t done, std::uint64_t count) {
          std::memcpy(PyBytes_AS_STRING(chunk.ptr()) + done,
                      static_cast<const char*>(sources_[index].data) + within, count);
        });
    left_ -= size;
    return chunk;
  }

 private:
  TensorArguments arguments_{Py_None};
  std::vector<TensorRef> sources_;
  protocol::Layout layout_;
  protocol::Cursor cursor_;
  std::uint64_t left_ = 0;
};

class Assembler {
 public:
  Assembler(const nb::list& header, nb::handle request_id, nb::handle meta, nb::handle stage)
      : stage_(Text(stage, "a stage")) {
    *header_ = {.request_id = Text(request_id, "request_id"),
                .meta = Bytes(meta, "meta"),
                .layout = protocol::Layout(header.size())};
    for (const nb::handle tensor : header) {
      header_->layout.Add(Bytes(tensor[0], "a name"), ToDType(tensor[1]),
                          nb::cast<std::vector<std::int64_t>>(tensor[2]));
    }
    payload_ = Allocate(header_->layout.end());
    left_ = header_->layout.nbytes();
  }

  // Returns the message once all of its bytes have been written, and None until then.
  nb::object Write(const nb::bytes& chunk) {
    if (chunk.size() > left_)
      throw Corrupt("the gateway has sent more bytes than its tensors hold");
    const protocol::Layout& layout = header_->layout;
    cursor_.Advance(
        layout, chunk.size(),
        [&](std::size_t index, std::uint64_t within, std::uint64_t done, std::uint64_t count) {
          std::memcpy(payload_.data + layout[index].offset + within, chunk.c_str() + done, count);
        });
    left_ -= chunk.size();
    if (left_ > 0) return nb::none();
    return Wrap(internal::Access::MakeMessage(
        {.sender = std::make_shared<Peer>(Peer{.name = "gateway"}),
         .header = header_,
         .payload = payload_,
         .path = Path::kInline,
         .writable = true,
         .origin =
             std::make_shared<internal::PipelineOrigin>(internal::PipelineOrigin{stage_, {}})}));
  }

 private:
  std::string stage_;
  std::shared_ptr<protocol::MessageHeader> header_ = std::make_shared<protocol::MessageHeader>();
  protocol::Region payload_;
  protocol::Cursor cursor_;
  std::uint64_t left_ = 0;
};

}  // namespace

void BindChunks(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<Chunker>(module, "Chunker")
      .def(nb::init<nb::handle>(), any)
      .def("header", &Chunker::Header)
      .def("read", &Chunker::Read);
  module.def("host_elements", HostElements);
  nb::class_<Assembler>(module, "Assembler")
      .def(nb::init<const nb::list&, nb::handle, nb::handle, nb::handle>())
      .def("write", &Assembler::Write);
}

}  // namespace tensorferry::python
