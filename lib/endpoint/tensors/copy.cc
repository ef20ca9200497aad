// From dense host memory to a caller's tensors, and back.

#include "tensorferry/copy.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/callback.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "device/backend.h"
#include "device/transfer.h"
#include "endpoint/access.h"
#include "endpoint/tensors/landing.h"

namespace tensorferry {
namespace {

using device::Geometry;
using device::View;
using Owners = std::vector<std::shared_ptr<const void>>;

void RequireSame(std::string_view name, DType dtype, std::span<const std::int64_t> shape,
                 const TensorOut& out) {
  internal::RequireFit(name, dtype, shape, out);
  View::Of(out).CheckAsTarget();
}

base::Time DeadlineOf(std::optional<Duration> timeout) {
  return timeout ? base::After(base::Clock::now(), *timeout) : base::kNever;
}

Copy Launch(device::Direction direction, std::vector<device::Move> moves, const std::byte* block,
            std::shared_ptr<const void> memory, Owners owners, std::optional<Duration> timeout) {
  const auto transfer =
      device::Transfer::Plan(direction, std::move(moves), device::StreamOrder::kFollows);
  auto completion = base::MakeProcessBound<device::Completion>(std::move(memory));
  completion->Keep(std::move(owners));
  completion->AddPart();
  try {
    transfer->Launch(const_cast<std::byte*>(block), completion, {DeadlineOf(timeout)});
  } catch (const Error& error) {
    // What was queued may still write to a host target, and only the Copy can tell until when.
    completion->Fail(error);
    if (direction == device::Direction::kToDevice) {
      completion->Abandon();
      completion->EndPart();
      throw;
    }
  } catch (const std::exception& error) {
    completion->Fail(Exhausted(error.what()));
  }
  completion->EndPart();
  return internal::Access::MakeCopy(std::move(completion));
}

// Copies dense tensors that lie in one block to their targets, none before all have been checked.
class Unpacking {
 public:
  explicit Unpacking(const void* block) : block_(static_cast<const std::byte*>(block)) {}

  void Add(std::string_view name, const void* from, const TensorOut& out) {
    device::Move move{std::string(name), out.device.value_or(Device()), out.data,
                      Geometry(View::Of(out)), static_cast<const std::byte*>(from) - block_};
    if (move.geometry.nbytes() == 0) return;
    (out.device ? on_devices_ : on_host_).push_back(std::move(move));
    if (out.device) Keep(out.owner);
  }

  void Keep(std::shared_ptr<const void> owner) { owners_.push_back(std::move(owner)); }

  Copy Run(std::shared_ptr<const void> memory, std::optional<Duration> timeout) {
    Copy copy = internal::Access::MakeCopy(nullptr);
    if (!on_devices_.empty()) {
      copy = Launch(device::Direction::kToDevice, std::move(on_devices_), block_, std::move(memory),
                    std::move(owners_), timeout);
    }
    for (const device::Move& move : on_host_) ScatterOnHost(move);
    return copy;
  }

 private:
  void ScatterOnHost(const device::Move& move) const {
    const std::byte* from = block_ + move.offset;
    const auto* const to = static_cast<const std::byte*>(move.data);
    std::vector<std::byte> aside;
    if (std::less<>()(to + move.geometry.lowest(), from + move.geometry.nbytes()) &&
        std::less_equal<>()(from, to + move.geometry.highest())) {
      aside.assign(from, from + move.geometry.nbytes());
      from = aside.data();
    }
    move.geometry.Scatter(from, const_cast<void*>(move.data));
  }

  const std::byte* block_;
  std::vector<device::Move> on_host_;
  std::vector<device::Move> on_devices_;
  Owners owners_;
};

Copy CopyFromDevice(const TensorRef& from, const TensorOut& to, std::optional<Duration> timeout) {
  if (to.device || !View::Of(to).IsDense()) {
    throw InvalidArgument(
        fmt::format("tensor {}: from a GPU it can be copied only to dense host memory",
                    base::Quote(from.name)));
  }
  std::vector<device::Move> moves = {
      {from.name, *from.device, from.data, Geometry(View::Of(from))}};
  if (moves[0].geometry.nbytes() == 0) return internal::Access::MakeCopy(nullptr);
  return Launch(device::Direction::kToHost, std::move(moves), static_cast<std::byte*>(to.data),
                nullptr, {from.owner, to.owner}, timeout);
}

}  // namespace

Copy internal::Access::MakeCopy(std::shared_ptr<device::Completion> completion) {
  Copy copy;
  copy.completion_ = std::move(completion);
  return copy;
}

Device MarkStream(const Device& device) {
  if (device.mark) return device;
  return {device.ordinal, device.stream, device::MarkCudaStream(device)};
}

bool Copy::done() const { return !completion_ || completion_->done(); }

void Copy::Wait(std::optional<Duration> timeout) const {
  if (!completion_) return;
  const base::Time deadline = DeadlineOf(timeout);
  while (!completion_->WaitUntil(std::min(deadline, base::Interrupt::Due(base::Clock::now())))) {
    if (base::Clock::now() >= deadline || base::Interrupt::Raised())
      throw Timeout("the copy is still under way");
  }
  completion_->RaiseFailure();
}

void Copy::OnDone(std::function<void(const std::optional<Error>&)> callback) const {
  if (completion_) return completion_->OnDone(std::move(callback));
  base::RunCallback(callback, std::nullopt);
}

Copy CopyTensor(const TensorRef& from, const TensorOut& to, std::optional<Duration> timeout) {
  const View source = View::Of(from);
  const std::vector<std::int64_t> shape = source.PackedShape();
  const std::uint64_t nbytes = ByteSize(from.dtype, shape);
  source.CheckAsSource();
  RequireSame(from.name, from.dtype, shape, to);
  if (from.device) return CopyFromDevice(from, to, timeout);

  protocol::Region gathered;
  if (!source.IsDense() && nbytes != 0) {
    gathered = protocol::Region::OnHeap(nbytes);
    Geometry(source).Gather(from.data, gathered.data);
  }
  const void* const dense = gathered.keep ? gathered.data : from.data;
  Unpacking unpacking(dense);
  unpacking.Add(from.name, dense, to);
  unpacking.Keep(from.owner);
  unpacking.Keep(from.buffer);
  return unpacking.Run(gathered.keep, timeout);
}

Copy Tensor::CopyTo(const TensorOut& out, std::optional<Duration> timeout) const {
  RequireSame(name_, dtype_, shape(), out);
  const std::byte* const from = internal::Access::SourceFor(*this, out);
  Unpacking unpacking(from);
  unpacking.Add(name_, from, out);
  return unpacking.Run(body_, timeout);
}

Copy Message::CopyTo(const std::vector<TensorOut>& targets, std::optional<Duration> timeout) const {
  Unpacking unpacking(targets.empty()
                          ? nullptr
                          : internal::Access::SourceFor((*this)[targets[0].name], targets[0]));
  for (const TensorOut& out : targets) {
    const Tensor tensor = (*this)[out.name];
    RequireSame(out.name, tensor.dtype(), tensor.shape(), out);
    unpacking.Add(out.name, internal::Access::SourceFor(tensor, out), out);
  }
  return unpacking.Run(body_, timeout);
}

}  // namespace tensorferry
