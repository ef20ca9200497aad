// Copies between a GPU and the arena, beside the driver's own.

#include "diagnostics/bench/comparison.h"
#include "tensorferry/error.h"

#ifndef TENSORFERRY_WITH_CUDA

tensorferry::bench::Comparisons tensorferry::bench::CompareDeviceCopies(std::uint64_t,
                                                                        std::uint64_t,
                                                                        const Config&) {
  throw ConfigError("this build of Tensorferry was made without the CUDA Toolkit");
}

#else

#include <bit>
#include <cstring>

#include "base/text.h"
#include "device/cuda/context.h"
#include "device/device_segment.h"
#include "diagnostics/bench/contender.h"
#include "diagnostics/common/helpers.h"

namespace tensorferry::diagnostics::bench {
namespace {

constexpr std::int64_t kPages = 4096;

constexpr const char* kSpinPtx = R"(
.version 6.0
.target sm_52
.address_size 64

.visible .entry spin(.param .u64 nanoseconds)
{
  .reg .pred %p;
  .reg .u64 %now, %end;
  ld.param.u64 %end, [nanoseconds];
  mov.u64 %now, %globaltimer;
  add.u64 %end, %end, %now;
AGAIN:
  mov.u64 %now, %globaltimer;
  setp.ge.u64 %p, %now, %end;
  @%p ret;
  bra AGAIN;
}
)";

// What it takes from the driver lasts until the program ends.
class DeviceBench {
 public:
  DeviceBench(std::uint64_t bytes, const Config& config)
      : context_(device::Context::Of(config.cuda_device.value())),
        arena_path_(PreferredPath(config)),
        sender_({}, config),
        receiver_({}, config),
        expected_(
            RandomTensors(1, {kPages, static_cast<std::int64_t>(bytes) / 2 / kPages}, 1).at(0)),
        size_(ByteSize(expected_.dtype, expected_.shape)),
        pageable_(size_) {
    TF_CUDA_CHECK(context_, cuStreamCreateWithPriority, &stream_, CU_STREAM_NON_BLOCKING, 0);
    TF_CUDA_CHECK(context_, cuStreamCreateWithPriority, &compute_, CU_STREAM_NON_BLOCKING, 0);
    TF_CUDA_CHECK(context_, cuMemAlloc, &memory_, size_);
    TF_CUDA_CHECK(context_, cuMemHostAlloc, &pinned_, size_, 0);
    CUmodule module = nullptr;
    TF_CUDA_CHECK(context_, cuModuleLoadData, &module, kSpinPtx);
    TF_CUDA_CHECK(context_, cuModuleGetFunction, &spin_, module, "spin");
    Upload(expected_.data);
  }

  Comparisons Run(std::uint64_t rounds) {
    const PageList pages{ShuffledPages(kPages)};
    Comparison out{"device to host",
                   size_,
                   {{"cuMemHostAlloc", [&] { return Download(pinned_); }},
                    {"pageable", [&] { return Download(pageable_.data()); }},
                    {"arena", [&] { return Send({}); }},
                    {"arena, 4096 pages", [&] { return Send(pages); }},
                    {"bounce buffers", [&] { return Bounce(Ref({}), OnHost()); }}},
                   2};
    Comparison in{"host to device",
                  size_,
                  {{"cuMemHostAlloc", [&] { return Upload(pinned_); }},
                   {"pageable", [&] { return Upload(pageable_.data()); }},
                   {"arena", [&] { return Receive({}); }},
                   {"arena, 4096 pages", [&] { return Receive(pages); }},
                   {"bounce buffers", [&] { return Bounce(expected_, Out({})); }}},
                  2};
    out.Measure(rounds);
    in.Measure(rounds);
    const Duration length = out.ways[2].median;
    Comparison overlap{"a send and a kernel as long",
                       size_,
                       {{"in turn", [&] { return WithKernel(length, false); }},
                        {"at once", [&] { return WithKernel(length, true); }}}};
    return {base::Quote(device::ListGpus().at(context_.ordinal()).name),
            {out, in, overlap.Measure(rounds)}};
  }

 private:
  TensorOut Out(const std::optional<PageList>& pages) const {
    return {"x",
            std::bit_cast<void*>(memory_),
            expected_.dtype,
            expected_.shape,
            {},
            nullptr,
            Device{context_.ordinal(), stream_},
            pages};
  }

  TensorRef Ref(const std::optional<PageList>& pages) const {
    const TensorOut out = Out(pages);
    return {.name = "x",
            .data = out.data,
            .dtype = out.dtype,
            .shape = out.shape,
            .device = out.device,
            .pages = pages};
  }

  TensorOut OnHost() { return {"x", pageable_.data(), expected_.dtype, expected_.shape}; }

  void Verify(const void* bytes) const {
    if (std::memcmp(bytes, expected_.data, size_) != 0) throw Corrupt("a copy gave wrong bytes");
  }

  void Wipe() const {
    context_.Check(
        TF_CUDA_ENTRY(context_.driver(), cuMemsetD8Async, 3020)(memory_, 0, size_, stream_),
        "cuMemsetD8Async");
    TF_CUDA_CHECK(context_, cuStreamSynchronize, stream_);
  }

  Duration Upload(const void* from) const {
    return Time([&] {
      TF_CUDA_CHECK(context_, cuMemcpyHtoDAsync, memory_, from, size_, stream_);
      TF_CUDA_CHECK(context_, cuStreamSynchronize, stream_);
    });
  }

  Duration Download(void* to) const {
    const Duration time = Time([&] {
      TF_CUDA_CHECK(context_, cuMemcpyDtoHAsync, to, memory_, size_, stream_);
      TF_CUDA_CHECK(context_, cuStreamSynchronize, stream_);
    });
    Verify(to);
    return time;
  }

  Duration Bounce(const TensorRef& from, const TensorOut& to) {
    std::ranges::fill(pageable_, std::byte{});
    if (to.device) Wipe();
    const Duration time = Time([&] { CopyTensor(from, to).Wait(kWaitTimeout); });
    if (to.device) Download(pageable_.data());
    Verify(pageable_.data());
    return time;
  }

  Tensor Take() {
    const Message message = receiver_.Recv({.timeout = kWaitTimeout});
    if (message.path() != arena_path_)
      throw Exhausted("the arena has no room: give a smaller --size");
    return message.at(0);
  }

  Duration Send(const std::optional<PageList>& pages) {
    const TensorRef source = Ref(pages);
    AwaitReleases(sender_);
    const Duration time = Time([&] { sender_.Send(receiver_.name(), {source}); });
    TensorOut check = OnHost();
    check.pages = pages;
    const Tensor tensor = Take();
    tensor.CopyTo(check);
    std::ranges::fill(tensor.mutable_bytes(), std::byte{});
    Verify(pageable_.data());
    return time;
  }

  Duration Receive(const std::optional<PageList>& pages) {
    TensorRef source = expected_;
    source.pages = pages;
    AwaitReleases(sender_);
    sender_.Send(receiver_.name(), {source});
    const Tensor tensor = Take();
    const TensorOut target = Out(pages);
    Wipe();
    const Duration time = Time([&] { tensor.CopyTo(target).Wait(kWaitTimeout); });
    Download(pinned_);
    return time;
  }

  Duration WithKernel(Duration length, bool at_once) {
    auto nanoseconds = static_cast<std::uint64_t>(length.count());
    void* argument = &nanoseconds;
    AwaitReleases(sender_);
    const Duration time = Time([&] {
      TF_CUDA_CHECK(context_, cuLaunchKernel, spin_, 1, 1, 1, 1, 1, 1, 0, compute_, &argument,
                    nullptr);
      if (!at_once) TF_CUDA_CHECK(context_, cuStreamSynchronize, compute_);
      sender_.Send(receiver_.name(), {Ref({})});
      TF_CUDA_CHECK(context_, cuStreamSynchronize, compute_);
    });
    Verify(Take().data());
    return time;
  }

  const device::Context& context_;
  device::Context::Scope scope_{context_};
  Path arena_path_;  // A message on any other path was not read in place from the arena.
  Endpoint sender_;
  Endpoint receiver_;
  TensorRef expected_;
  std::uint64_t size_;
  std::vector<std::byte> pageable_;
  void* pinned_ = nullptr;
  CUdeviceptr memory_ = 0;
  CUstream stream_ = nullptr;
  CUstream compute_ = nullptr;
  CUfunction spin_ = nullptr;
};

}  // namespace

Comparisons CompareDeviceCopies(std::uint64_t bytes, std::uint64_t rounds, const Config& config) {
  Config with_device = config;
  with_device.cuda_device = config.cuda_device.value_or(0);
  return DeviceBench(bytes, with_device).Run(rounds);
}

}  // namespace tensorferry::diagnostics::bench

#endif
