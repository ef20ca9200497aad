#include "endpoint/packing.h"

#include <fmt/core.h>

#define XXH_STATIC_LINKING_ONLY  // For XXH3_state_t on the stack.
#include <xxhash.h>

#include <cstring>
#include <span>
#include <vector>

#include "base/text.h"
#include "protocol/limits.h"

namespace tensorferry::internal {
namespace {

struct Axis {
  std::int64_t count = 1;
  std::int64_t step = 0;  // In bytes.
};

std::int64_t ElementBits(DType dtype) { return std::int64_t{dtype.bits} * dtype.lanes; }

// A constant size lets the compiler turn the copy into one load and store.
template <std::size_t kSize>
void CopyRuns(Axis axis, std::size_t size, const std::byte* from, std::byte* to) {
  for (std::int64_t i = 0; i < axis.count; ++i) {
    std::memcpy(to + i * size, from + i * axis.step, kSize != 0 ? kSize : size);
  }
}

// `axes` are innermost first, and `run` bytes are adjacent. Returns the end of what was written.
std::byte* Gather(std::span<const Axis> axes, std::size_t run, const std::byte* from,
                  std::byte* to) {
  const Axis outer = axes.back();
  if (axes.size() > 1) {
    for (std::int64_t i = 0; i < outer.count; ++i) {
      to = Gather(axes.first(axes.size() - 1), run, from + i * outer.step, to);
    }
    return to;
  }
  switch (run) {
    case 1:
      CopyRuns<1>(outer, run, from, to);
      break;
    case 2:
      CopyRuns<2>(outer, run, from, to);
      break;
    case 4:
      CopyRuns<4>(outer, run, from, to);
      break;
    case 8:
      CopyRuns<8>(outer, run, from, to);
      break;
    default:
      CopyRuns<0>(outer, run, from, to);
      break;
  }
  return to + outer.count * run;
}

void CopyStrided(const TensorRef& tensor, std::byte* to) {
  const std::int64_t element = ElementBits(tensor.dtype) / 8;
  std::int64_t run = element;
  std::vector<Axis> axes;
  for (std::size_t i = tensor.shape.size(); i-- > 0;) {
    if (tensor.shape[i] == 1) continue;
    const Axis axis{tensor.shape[i], tensor.strides[i] * element};
    if (axes.empty() && axis.step == run) {
      run *= axis.count;
    } else {
      axes.push_back(axis);
    }
  }
  Gather(axes, run, static_cast<const std::byte*>(tensor.data), to);
}

void CheckSource(const TensorRef& tensor, std::uint64_t nbytes) {
  const auto refuse = [&](std::string_view why) {
    throw InvalidArgument(fmt::format("tensor {}: {}", base::Quote(tensor.name), why));
  };
  if (!tensor.strides.empty() && tensor.strides.size() != tensor.shape.size()) {
    refuse(fmt::format("it has {} strides for {} dimensions", tensor.strides.size(),
                       tensor.shape.size()));
  }
  if (nbytes == 0) return;
  if (tensor.data == nullptr) refuse("its data is a null pointer");
  if (IsDense(tensor)) return;
  if (ElementBits(tensor.dtype) % 8 != 0) refuse("elements that are not whole bytes must be dense");
  for (std::size_t i = 0; i < tensor.shape.size(); ++i) {
    std::int64_t reach = (tensor.shape[i] - 1) * ElementBits(tensor.dtype);
    if (__builtin_mul_overflow(reach, tensor.strides[i], &reach))
      refuse("its strides overflow 64 bits");
  }
}

}  // namespace

bool IsDense(const TensorRef& tensor) {
  std::int64_t expected = 1;
  for (std::size_t i = tensor.strides.size(); i-- > 0;) {
    if (tensor.shape[i] != 1 && tensor.strides[i] != expected) return false;
    expected *= tensor.shape[i];
  }
  return true;
}

std::shared_ptr<protocol::Contents> Describe(TensorList tensors, const std::string& request_id,
                                             const std::string& key, const std::string& meta) {
  protocol::CheckName("request_id", request_id);
  protocol::CheckName("key", key);
  if (meta.size() > protocol::kMaxMetaBytes) {
    throw InvalidArgument(
        fmt::format("the meta has {} bytes, and the limit is {}. Send it as a tensor", meta.size(),
                    protocol::kMaxMetaBytes));
  }
  protocol::Layout layout(tensors.size());
  for (const TensorRef& tensor : tensors) {
    layout.Add(tensor.name, tensor.dtype, tensor.shape);
    CheckSource(tensor, layout[layout.size() - 1].nbytes);
  }
  return std::make_shared<protocol::Contents>(
      protocol::Contents{request_id, key, meta, std::move(layout)});
}

void Pack(TensorList tensors, const protocol::Layout& layout, std::byte* payload) {
  std::uint64_t end = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const protocol::Layout::Item item = layout[i];
    if (item.offset > end) std::memset(payload + end, 0, item.offset - end);
    end = item.offset + item.nbytes;
    if (item.nbytes == 0) continue;
    if (IsDense(tensors[i])) {
      std::memcpy(payload + item.offset, tensors[i].data, item.nbytes);
    } else {
      CopyStrided(tensors[i], payload + item.offset);
    }
  }
}

std::uint64_t Checksum(const protocol::Contents& contents, const std::byte* payload) {
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_64bits_reset(&state);
  const auto add = [&](const void* data, std::uint64_t size) {
    XXH3_64bits_update(&state, &size, sizeof size);
    if (size != 0) XXH3_64bits_update(&state, data, size);
  };
  for (const std::string* text : {&contents.request_id, &contents.key, &contents.meta}) {
    add(text->data(), text->size());
  }
  for (std::size_t i = 0; i < contents.layout.size(); ++i) {
    const protocol::Layout::Item item = contents.layout[i];
    add(item.name.data(), item.name.size());
    add(&item.dtype, sizeof item.dtype);
    add(item.shape.data(), item.shape.size_bytes());
    add(payload + item.offset, item.nbytes);
  }
  return XXH3_64bits_digest(&state);
}

}  // namespace tensorferry::internal
