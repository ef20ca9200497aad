#include "endpoint/tensors/landing.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>
#include <utility>

#include "base/text.h"
#include "device/nvtx_range.h"
#include "endpoint/access.h"

namespace tensorferry::internal {

void RequireFit(std::string_view name, DType dtype, std::span<const std::int64_t> shape,
                const TensorOut& out) {
  const auto target = device::View::Of(out);
  const std::vector<std::int64_t> wanted = target.PackedShape();
  if (dtype != out.dtype || !std::ranges::equal(shape, wanted)) {
    throw InvalidArgument(fmt::format("tensor {} is {}[{}], and its target{} {}[{}]",
                                      base::Quote(name), ToString(dtype), fmt::join(shape, ", "),
                                      out.pages ? "'s pages are" : " is", ToString(out.dtype),
                                      fmt::join(wanted, ", ")));
  }
}

Landing::Landing(std::vector<TensorOut> targets, ParallelCopier& copier) : copier_(copier) {
  std::set<std::string> names;
  targets_.reserve(targets.size());
  for (TensorOut& out : targets) {
    if (!names.insert(out.name).second)
      throw InvalidArgument(fmt::format("tensor {} has two targets", base::Quote(out.name)));
    const auto view = device::View::Of(out);
    ByteSize(out.dtype, view.PackedShape());
    view.CheckAsTarget();
    device::Geometry geometry(view);
    if (out.device) {
      const auto known = std::ranges::find_if(marks_, [&](const Device& marked) {
        return marked.ordinal == out.device->ordinal && marked.stream == out.device->stream &&
               (!out.device->mark || marked.mark == out.device->mark);
      });
      out.device = known != marks_.end() ? *known : marks_.emplace_back(MarkStream(*out.device));
    }
    targets_.push_back({std::move(out), std::move(geometry)});
  }
}

protocol::LentTargets Landing::LendableTargets() const {
  // Each is fetched by requests of its own, which for a smaller one cost more than its copy.
  constexpr std::uint64_t kLeastBytes = 256 * kKiB;
  struct Extent {
    std::byte* begin;
    std::byte* end;
    bool is_dense;

    auto operator<=>(const Extent&) const = default;
  };
  std::map<Extent, std::vector<const Target*>> by_extent;
  for (const Target& target : targets_) {
    if (target.out.device || target.geometry.nbytes() == 0) continue;
    auto* const data = static_cast<std::byte*>(target.out.data);
    by_extent[{data + target.geometry.lowest(), data + target.geometry.highest() + 1,
               !target.out.pages && device::View::Of(target.out).IsDense()}]
        .push_back(&target);
  }
  protocol::LentTargets lendable;
  std::byte* end = nullptr;
  for (auto next = by_extent.begin(); next != by_extent.end();) {
    const auto& [extent, targets] = *next++;
    const bool is_alone =
        end <= extent.begin && (next == by_extent.end() || extent.end <= next->first.begin);
    end = std::max(end, extent.end);
    if (!is_alone || !extent.is_dense || targets.front()->geometry.nbytes() < kLeastBytes) continue;
    for (const Target* target : targets) lendable.emplace(target->out.name, extent.begin);
  }
  return lendable;
}

void Landing::Begin(const protocol::MessageHeader& header, base::Time deadline) {
  for (Target& target : targets_) {
    const auto index = header.layout.Find(target.out.name);
    if (!index) {
      throw InvalidArgument(fmt::format("tensor {} has a target, but is not among those fetched",
                                        base::Quote(target.out.name)));
    }
    const protocol::Layout::Item item = header.layout[*index];
    RequireFit(item.name, item.dtype, item.shape, target.out);
    target.offset = item.offset;
  }
  // Of targets that are the same memory, such as tied weights, only the last is written.
  std::unordered_map<const void*, Target*> by_address;
  for (Target& target : targets_) {
    Target* const earlier = std::exchange(by_address[target.out.data], &target);
    if (earlier != nullptr &&
        device::View::Of(earlier->out).IsSameMemory(device::View::Of(target.out)))
      earlier->done = earlier->geometry.nbytes();
  }
  std::ranges::sort(targets_, {}, &Target::offset);
  // A copy that is queued cannot be taken back, so none is queued behind work that may be stuck.
  for (const Device& marked : marks_) device::AwaitMark(marked, {deadline});
  has_begun_ = true;
}

void Landing::Land(const protocol::Arrival& arrival, base::Time deadline) {
  if (!has_begun_) Begin(*arrival.header, deadline);
  for (Target& target : targets_) target.packed = arrival.payload.At(target.offset);
  CopyUpTo(arrival.size, arrival.payload.keep);
}

void Landing::CopyUpTo(std::uint64_t end, std::shared_ptr<const void> memory) {
  std::vector<ParallelCopier::Part> on_host;
  std::vector<device::Move> on_devices;
  auto* const block = const_cast<std::byte*>(targets_.front().packed);
  for (Target& target : targets_) {
    if (end <= target.offset) break;
    const device::PackedRange range{target.done,
                                    std::min(target.geometry.nbytes(), end - target.offset)};
    if (range.end <= range.begin) continue;
    target.done = range.end;
    const TensorOut& out = target.out;
    const std::byte* const packed = target.packed;
    if (out.device) {
      on_devices.push_back(
          {out.name, *out.device, out.data, target.geometry, packed - block, range});
    } else if (packed != out.data) {
      on_host.push_back({out.data, packed, &target.geometry, range});
    }
  }
  if (!on_devices.empty()) {
    const auto transfer = device::Transfer::Plan(
        device::Direction::kToDevice, std::move(on_devices), device::StreamOrder::kRunsFreely);
    const auto copy = base::MakeProcessBound<device::Completion>(std::move(memory));
    copy->Abandon();  // Finish reports its failure, unless the get has one of its own.
    transfer->Launch(block, copies_.emplace_back(copy), {});
  }
  if (on_host.empty()) return;
  const device::NvtxRange shown("tensorferry: copy on host");
  copier_.Scatter(on_host);
}

void Landing::AwaitCopies() {
  for (const auto& copy : copies_) copy->WaitUntil(base::kNever);
}

Message Landing::Finish(const Message& message, base::Time deadline) {
  MessageBody body = Access::BodyOf(message);
  const protocol::Layout& layout = body.header->layout;
  if (!has_begun_) Begin(*body.header, deadline);
  for (Target& target : targets_)
    target.packed = Access::SourceFor(message[target.out.name], target.out);
  CopyUpTo(layout.end(), std::make_shared<Message>(message));
  AwaitCopies();
  for (const auto& copy : std::exchange(copies_, {})) copy->RaiseFailure();

  std::vector<bool> has_target(layout.size());
  for (const Target& target : targets_) has_target[layout.Find(target.out.name).value()] = true;
  std::vector<Selection> others;
  for (std::size_t i = 0; i < layout.size(); ++i) {
    if (!has_target[i]) others.push_back({std::string(layout[i].name)});
  }
  auto header = std::make_shared<protocol::MessageHeader>(*body.header);
  header->layout = layout.Select(others);
  body.header = std::move(header);
  if (others.empty()) body.payload = {};
  return Access::MakeMessage(std::move(body));
}

}  // namespace tensorferry::internal
