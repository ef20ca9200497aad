#include "endpoint/tensors/packing.h"

#include <fmt/core.h>

#define XXH_STATIC_LINKING_ONLY  // For XXH3_state_t on the stack.
#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/hot_path.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "channel/embedded/embedded_channel.h"
#include "device/device_arena.h"
#include "device/device_segment.h"
#include "device/nvtx_range.h"
#include "endpoint/access.h"
#include "protocol/limits.h"

namespace tensorferry::internal {

using device::Geometry;
using device::View;

static_assert(device::DeviceArena::kLeastBytes > channel::kMaxEmbeddedBytes);
// In the device arena, a host tensor crosses PCIe twice.
constexpr std::uint64_t kGpuBytesForEachOnHost = 8;

namespace {

// Further ones are not looked for again, so that a message takes linear time.
constexpr std::ptrdiff_t kMostViewsAtAnAddress = 8;

// Whether the two are the same memory, which the same work has written. `earlier` has been checked.
bool IsTied(const TensorRef& tensor, const TensorRef& earlier) try {
  const auto work = [](const TensorRef& one) {
    return one.device ? std::tuple(one.device->ordinal, one.device->stream, one.device->mark.get())
                      : std::tuple<int, void*, void*>(-1, nullptr, nullptr);
  };
  View::Of(tensor).CheckAsSource();
  return work(tensor) == work(earlier) && ByteSize(tensor.dtype, tensor.shape) != 0 &&
         View::Of(tensor).IsSameMemory(View::Of(earlier));
} catch (const InvalidArgument&) {
  return false;  // Describe refuses it, by name.
}

}  // namespace

TF_RARE_PATH std::shared_ptr<protocol::MessageHeader> Describe(TensorList tensors,
                                                               const std::string& request_id,
                                                               const std::string& key,
                                                               const std::string& meta) {
  protocol::CheckName("request_id", request_id);
  protocol::CheckName("key", key);
  if (meta.size() > protocol::kMaxMetaBytes) {
    throw InvalidArgument(
        fmt::format("the meta has {} bytes, and the limit is {}. Send it as a tensor", meta.size(),
                    protocol::kMaxMetaBytes));
  }
  protocol::Layout layout(tensors.size());
  std::unordered_multimap<const void*, std::size_t> by_address;
  for (const TensorRef& tensor : tensors) {
    const View view = View::Of(tensor);
    std::optional<std::uint64_t> offset;
    if (tensors.size() > 1 && !tensor.pages) {
      const auto [first, last] = by_address.equal_range(tensor.data);
      const auto tied = std::find_if(first, last, [&](const auto& earlier) {
        return IsTied(tensor, tensors[earlier.second]);
      });
      if (tied != last) {
        offset = layout[tied->second].offset;
      } else if (std::distance(first, last) < kMostViewsAtAnAddress) {
        by_address.emplace(tensor.data, layout.size());
      }
    }
    if (tensor.pages) {
      layout.Add(tensor.name, tensor.dtype, view.PackedShape());
    } else {
      layout.Add(tensor.name, tensor.dtype, tensor.shape, offset);
    }
    view.CheckAsSource();
  }
  return std::make_shared<protocol::MessageHeader>(
      protocol::MessageHeader{request_id, key, meta, std::move(layout)});
}

Packer::Packer(TensorList tensors, const protocol::MessageHeader& header, ParallelCopier& copier)
    : header_(header), copier_(copier) {
  std::vector<device::Move> moves;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorRef& tensor = tensors[i];
    if (!tensor.device || header.layout[i].nbytes == 0 || header.layout[i].is_tied) continue;
    moves.push_back({tensor.name, *tensor.device, tensor.data, Geometry(View::Of(tensor)),
                     static_cast<std::ptrdiff_t>(header.layout[i].offset)});
  }
  if (moves.empty()) return;
  std::uint64_t on_gpu = 0;
  for (const device::Move& move : moves) on_gpu += move.range.size();
  const int ordinal = moves.front().device.ordinal;
  if (on_gpu >= device::DeviceArena::kLeastBytes &&
      header.layout.nbytes() - on_gpu <= on_gpu / kGpuBytesForEachOnHost &&
      std::ranges::all_of(moves,
                          [&](const auto& move) { return move.device.ordinal == ordinal; })) {
    gpu_ = ordinal;
  }
  transfer_ = device::Transfer::Plan(device::Direction::kToHost, std::move(moves),
                                     device::StreamOrder::kRunsFreely);
}

void Packer::PackHostTensors(TensorList tensors, std::byte* payload,
                             const Progress& progress) const {
  const bool is_large = header_.layout.end() >= ParallelCopier::kLeastBytes;
  std::vector<Geometry> geometries;
  if (is_large) geometries.reserve(tensors.size());
  std::vector<ParallelCopier::Part> shared;
  std::uint64_t end = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const protocol::Layout::Item item = header_.layout[i];
    if (item.is_tied) continue;
    if (item.offset > end) std::memset(payload + end, 0, item.offset - end);
    end = item.offset + item.nbytes;
    if (item.nbytes == 0 || tensors[i].device) continue;
    const View view = View::Of(tensors[i]);
    if (is_large) {
      const Geometry& geometry = geometries.emplace_back(view);
      shared.push_back({view.data, payload + item.offset, &geometry, geometry.whole()});
    } else if (view.IsDense()) {
      std::memcpy(payload + item.offset, view.data, item.nbytes);
    } else {
      Geometry(view).Gather(view.data, payload + item.offset);
    }
  }
  if (shared.empty()) return;
  const device::NvtxRange range("tensorferry: stage");
  if (!progress.on_start) return copier_.Gather(shared);
  progress.on_start();
  copier_.Gather(shared, [&](const std::byte* missing) { progress.on_staged(missing - payload); });
  progress.on_staged(header_.layout.end());
}

void Packer::UploadHostTensors(TensorList tensors, const protocol::Region& payload,
                               const device::WaitLimit& waiting) const {
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const protocol::Layout::Item item = header_.layout[i];
    if (item.nbytes == 0 || item.is_tied || tensors[i].device) continue;
    const Copy copy = CopyTensor(tensors[i], {.data = payload.data + item.offset,
                                              .dtype = item.dtype,
                                              .shape = {item.shape.begin(), item.shape.end()},
                                              .owner = payload.keep,
                                              .device = device::IdleStream(gpu_.value())});
    waiting.Until(item.nbytes,
                  [&](base::Time until) { return Access::CompletionOf(copy).WaitUntil(until); });
    copy.Wait();
  }
}

void Packer::AwaitDevices(device::Completion& completion, const device::WaitLimit& waiting,
                          const Progress& progress) const {
  const std::uint64_t size = header_.layout.end();
  std::uint64_t reported = 0;
  waiting.Until(size, [&](base::Time until) {
    while (const auto copied = completion.AwaitProgress(reported, until)) {
      if (std::exchange(reported, *copied) == 0) progress.on_start();
      progress.on_staged(reported);
    }
    return completion.done();
  });
  completion.RaiseFailure();
  if (reported > 0) progress.on_staged(size);
}

void Packer::Pack(TensorList tensors, const protocol::Region& payload,
                  const device::WaitLimit& waiting, const Progress& progress) {
  if (!transfer_) return PackHostTensors(tensors, payload.data, progress);
  const device::NvtxRange range("tensorferry: stage");
  const auto completion = std::make_shared<device::Completion>(payload.keep);
  if (progress.on_start) transfer_->ReportProgress();
  const auto give_up = [&] {
    std::vector<std::shared_ptr<const void>> owners;
    for (const TensorRef& tensor : tensors) {
      if (tensor.device) owners.push_back(tensor.owner);
    }
    completion->Abandon();
    completion->Keep(std::move(owners));
  };
  try {
    std::exchange(transfer_, nullptr)->Launch(payload.data, completion, waiting);
    if (payload.kind == protocol::MemoryKind::kDevice) {
      UploadHostTensors(tensors, payload, waiting);
    } else {
      PackHostTensors(tensors, payload.data, {});
    }
    AwaitDevices(*completion, waiting, progress);
  } catch (const Error& error) {
    give_up();
    if (error.code() != ErrorCode::kDevice && error.code() != ErrorCode::kTimeout) throw;
    Error(error.code(), fmt::format("cannot stage {}: {}", header_.Describe(), error.what()))
        .Raise();
  } catch (...) {
    give_up();
    throw;
  }
}

TF_RARE_PATH std::uint64_t Checksum(const protocol::MessageHeader& header,
                                    const protocol::Region& payload) {
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_64bits_reset(&state);
  std::uint64_t unchecked = 0;
  const auto add = [&](const void* data, std::uint64_t size) {
    XXH3_64bits_update(&state, &size, sizeof size);
    for (std::uint64_t at = 0; at < size; at += kMiB) {
      const std::uint64_t piece = std::min(kMiB, size - at);
      XXH3_64bits_update(&state, static_cast<const std::byte*>(data) + at, piece);
      unchecked += piece;
      if (unchecked < kMiB) continue;
      unchecked = 0;
      base::Interrupt::Check();
    }
  };
  for (const std::string* text : {&header.request_id, &header.key, &header.meta}) {
    add(text->data(), text->size());
  }
  for (std::size_t i = 0; i < header.layout.size(); ++i) {
    const protocol::Layout::Item item = header.layout[i];
    add(item.name.data(), item.name.size());
    add(&item.dtype, sizeof item.dtype);
    add(item.shape.data(), item.shape.size_bytes());
    add(payload.At(item.offset), item.nbytes);
  }
  return XXH3_64bits_digest(&state);
}

}  // namespace tensorferry::internal
