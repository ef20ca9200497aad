#include "protocol/codec.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "base/text.h"
#include "protocol/limits.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::protocol {
namespace {

constexpr std::int64_t kNoBound = std::numeric_limits<std::int64_t>::min();

void Require(bool condition, const char* complaint) {
  if (!condition) throw Corrupt(complaint);
}

void AddName(std::string_view name, pb::Names& names) {
  names.mutable_text()->append(name);
  names.add_sizes(static_cast<std::uint32_t>(name.size()));
}

// Takes the next `size` elements off `rest`.
template <typename T>
std::span<const T> Cut(std::span<const T>& rest, std::size_t size) {
  Require(size <= rest.size(), "a column of its table is too short");
  const auto taken = rest.first(size);
  rest = rest.subspan(size);
  return taken;
}

std::string_view CutName(std::span<const char>& rest, std::size_t size) {
  return {Cut(rest, size).data(), size};
}

void Encode(const Layout& layout, pb::Tensors& out) {
  const auto count = static_cast<int>(layout.size());
  pb::Names& names = *out.mutable_names();
  names.mutable_sizes()->Reserve(count);
  out.mutable_dtypes()->Reserve(count);
  out.mutable_offsets()->Reserve(count);
  for (std::size_t i = 0; i < layout.size(); ++i) {
    const Layout::Item item = layout[i];
    AddName(item.name, names);
    out.add_dtypes(item.dtype.code | std::uint32_t{item.dtype.bits} << 8U |
                   std::uint32_t{item.dtype.lanes} << 16U);
    out.mutable_ranks()->push_back(static_cast<char>(item.shape.size()));
    for (const std::int64_t extent : item.shape) out.add_extents(extent);
    out.add_offsets(item.offset);
  }
}

Layout Decode(const pb::Tensors& tensors) {
  const int count = tensors.dtypes_size();
  Layout layout(count);
  Require(tensors.names().sizes_size() == count && tensors.offsets_size() == count &&
              std::cmp_equal(tensors.ranks().size(), count),
          "the columns of its table differ in length");
  std::span<const char> names(tensors.names().text());
  std::span<const std::int64_t> extents(tensors.extents().data(), tensors.extents_size());
  for (int i = 0; i < count; ++i) {
    const std::uint32_t packed = tensors.dtypes(i);
    const DType dtype{static_cast<std::uint8_t>(packed), static_cast<std::uint8_t>(packed >> 8U),
                      static_cast<std::uint16_t>(packed >> 16U)};
    layout.Add(CutName(names, tensors.names().sizes(i)), dtype,
               Cut(extents, static_cast<std::uint8_t>(tensors.ranks()[i])), tensors.offsets(i));
  }
  Require(names.empty() && extents.empty(), "a column of its table is too long");
  return layout;
}

decltype(Profile::channels) DecodeChannels(const pb::Hello& hello) {
  const int count = hello.channels().sizes_size();
  Require(std::cmp_less_equal(count, kMaxChannels) && hello.advertisements().sizes_size() == count,
          "its list of channels is malformed");
  std::span<const char> names(hello.channels().text());
  std::span<const char> advertisements(hello.advertisements().text());
  decltype(Profile::channels) channels;
  for (int i = 0; i < count; ++i) {
    const std::string_view name = CutName(names, hello.channels().sizes(i));
    const std::string_view text = CutName(advertisements, hello.advertisements().sizes(i));
    Require(name.size() <= kMaxNameBytes && text.size() <= kMaxAdvertisementBytes,
            "a channel's name or advertisement is too long");
    channels.emplace(name, text);
  }
  return channels;
}

}  // namespace

Duration DecodeDuration(std::uint64_t nanoseconds) {
  return Duration(std::min<std::uint64_t>(nanoseconds, Duration::max().count()));
}

void Encode(const Profile& profile, pb::Hello& out) {
  out.set_version(kVersion);
  out.set_oldest_version(kVersion);
  out.set_instance(profile.peer.instance);
  out.set_name(profile.peer.name);
  out.set_group(profile.peer.group);
  out.set_address(profile.peer.address);
  out.set_inbox_max(profile.inbox_max);
  out.set_paths(profile.paths.bits());
  out.set_checksum(profile.checksum);
  out.set_ring(profile.ring);
  out.set_gives_room_in_order(profile.gives_room_in_order);
  out.set_peer_timeout_ns(profile.peer_timeout.count());
  for (const auto& [name, advertisement] : profile.channels) {
    AddName(name, *out.mutable_channels());
    AddName(advertisement, *out.mutable_advertisements());
  }
}

Profile Decode(const pb::Hello& hello) {
  if (hello.version() != kVersion) {
    throw ConfigError(fmt::format("{} speaks protocol version {}, and this release version {}",
                                  base::Quote(hello.name()), hello.version(), kVersion));
  }
  Require(hello.instance() != 0 && !hello.name().empty() && hello.peer_timeout_ns() != 0,
          "its hello is incomplete");
  Require(hello.name().size() <= kMaxNameBytes && hello.group().size() <= kMaxNameBytes &&
              hello.address().size() <= kMaxAddressBytes,
          "a name in its hello is too long");
  return {.peer = {hello.name(), hello.group(), hello.address(), hello.instance()},
          .inbox_max = hello.inbox_max(),
          .paths = PathSet(hello.paths()),
          .checksum = hello.checksum(),
          .peer_timeout = DecodeDuration(hello.peer_timeout_ns()),
          .ring = hello.ring(),
          .gives_room_in_order = hello.gives_room_in_order(),
          .channels = DecodeChannels(hello)};
}

void Encode(const OutboundMessage& message, pb::MessageDescriptor& out) {
  const MessageHeader& header = *message.header;
  if (!header.request_id.empty()) out.set_request_id(header.request_id);
  if (!header.key.empty()) out.set_key(header.key);
  if (!header.meta.empty()) out.set_meta(header.meta);
  if (header.checksum) out.set_checksum(*header.checksum);
  Encode(header.layout, *out.mutable_tensors());
  const std::uint64_t size = header.layout.end();
  out.set_size(size);
  out.set_cost(header.Cost());
  out.set_ttl_ns(message.ttl.count());
  out.set_call(message.call);
  out.set_counted(message.counted);
  out.set_replaceable(message.replaceable);
  out.set_commits(message.commits);
  out.mutable_channel()->assign(message.offer->channel());
  out.mutable_offer()->assign(message.offer->descriptor());
}

void RequireNames(std::string_view request_id, std::string_view key) try {
  CheckName("request_id", request_id);
  CheckName("key", key);
} catch (const InvalidArgument& error) {
  throw Corrupt(error.what());
}

Layout DecodeLayout(const pb::MessageDescriptor& descriptor) try {
  return Decode(descriptor.tensors());
} catch (const InvalidArgument& error) {
  throw Corrupt(error.what());
}

std::shared_ptr<const MessageHeader> DecodeHeader(pb::MessageDescriptor& descriptor,
                                                  const Layout* decoded) {
  auto header = std::make_shared<MessageHeader>();
  RequireNames(descriptor.request_id(), descriptor.key());
  header->layout = decoded != nullptr ? *decoded : DecodeLayout(descriptor);
  Require(descriptor.meta().size() <= kMaxMetaBytes, "its meta is past the limit");
  Require(descriptor.size() == header->layout.end(), "its size is not that of its tensors");
  Require(descriptor.cost() >= descriptor.size() + descriptor.meta().size() &&
              descriptor.cost() <= 2 * kMaxPayloadBytes,
          "it took the wrong credit");
  header->request_id = descriptor.request_id();
  header->key = descriptor.key();
  if (!descriptor.meta().empty()) header->meta = std::move(*descriptor.mutable_meta());
  if (descriptor.has_checksum()) header->checksum = descriptor.checksum();
  return header;
}

void Encode(const TicketRequest& request, pb::TicketRequest& out) {
  out.set_verb(static_cast<pb::TicketRequest::Verb>(request.verb));
  out.set_call(request.call);
  out.set_ticket(request.ticket);
  out.set_key(request.key);
  out.set_at_once(request.at_once);
  if (request.ttl) out.set_ttl_ns(request.ttl->count());
  const auto add = [&](const Slice& slice) {
    for (const auto& bound : {slice.begin, slice.end})
      out.add_bounds(bound ? std::max(*bound, kNoBound + 1) : kNoBound);
  };
  const bool only_rows = std::ranges::all_of(
      request.select, [](const Selection& selection) { return selection.inner.empty(); });
  for (const Selection& selection : request.select) {
    AddName(selection.name, *out.mutable_select());
    add({selection.begin, selection.end});
    std::ranges::for_each(selection.inner, add);
    if (!only_rows) out.add_inner_axes(selection.inner.size());
  }
  for (const auto& [name, form] : request.targets) {
    AddName(name, *out.mutable_targets());
    AddName(form, *out.mutable_targets());
  }
}

TicketRequest Decode(const pb::TicketRequest& request) {
  const int count = request.select().sizes_size();
  Require(request.verb() >= pb::TicketRequest::VERB_GET &&
              request.verb() <= pb::TicketRequest::VERB_FORGET,
          "its verb is unknown");
  Require(request.key().size() <= kMaxNameBytes, "its key is too long");
  Require(std::cmp_less_equal(count, kMaxTensors) &&
              (request.inner_axes().empty() || request.inner_axes_size() == count),
          "its selection is malformed");
  TicketRequest out{.verb = static_cast<TicketRequest::Verb>(request.verb()),
                    .call = request.call(),
                    .ticket = request.ticket(),
                    .key = request.key(),
                    .at_once = request.at_once()};
  if (request.has_ttl_ns()) out.ttl = DecodeDuration(request.ttl_ns());
  int used = 0;
  const auto next_bound = [&] {
    Require(used < request.bounds_size(), "its selection is malformed");
    const std::int64_t bound = request.bounds(used++);
    return bound == kNoBound ? std::nullopt : std::optional(bound);
  };
  std::span<const char> names(request.select().text());
  for (int i = 0; i < count; ++i) {
    Require(request.select().sizes(i) <= kMaxNameBytes, "a selected name is too long");
    Selection& selection = out.select.emplace_back(Selection{
        std::string(CutName(names, request.select().sizes(i))), next_bound(), next_bound()});
    const std::size_t inner_axes = request.inner_axes().empty() ? 0 : request.inner_axes(i);
    Require(inner_axes < kMaxRank, "a selection has too many axes");
    while (selection.inner.size() < inner_axes)
      selection.inner.push_back({next_bound(), next_bound()});
  }
  Require(used == request.bounds_size(), "its selection is malformed");
  const pb::Names& targets = request.targets();
  Require(
      targets.sizes_size() % 2 == 0 && std::cmp_less_equal(targets.sizes_size(), 2 * kMaxTensors),
      "its targets are malformed");
  std::span<const char> texts(targets.text());
  for (int i = 0; i < targets.sizes_size(); i += 2) {
    const std::string name(CutName(texts, targets.sizes(i)));
    out.targets.emplace_back(name, CutName(texts, targets.sizes(i + 1)));
  }
  return out;
}

void Encode(const Error& error, pb::Failure& out) {
  out.set_code(static_cast<std::uint32_t>(error.code()));
  out.set_text(error.what());
}

Error Decode(const pb::Failure& failure) {
  const bool known = failure.code() >= static_cast<std::uint32_t>(ErrorCode::kConfig) &&
                     failure.code() <= static_cast<std::uint32_t>(ErrorCode::kClosed);
  return {known ? static_cast<ErrorCode>(failure.code()) : ErrorCode::kCorrupt,
          base::Printable(std::string_view(failure.text()).substr(0, 2 * kKiB))};
}

std::string EncodeTicket(const TicketId& ticket) {
  pb::Ticket out;
  out.set_instance(ticket.owner);
  out.set_id(ticket.id);
  out.set_address(ticket.address);
  out.set_version(kVersion);
  return out.SerializeAsString();
}

TicketId DecodeTicket(std::string_view bytes) {
  pb::Ticket ticket;
  if (bytes.size() > 2 * kMaxAddressBytes ||
      !ticket.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())) ||
      ticket.instance() == 0 || ticket.id() == 0 || ticket.address().empty()) {
    throw InvalidArgument(
        fmt::format("these {} bytes are not a ticket: {}", bytes.size(), base::Quote(bytes)));
  }
  if (ticket.version() != kVersion) {
    throw InvalidArgument(
        fmt::format("this ticket from {} is of protocol version {}, and this release speaks {}",
                    base::Quote(ticket.address()), std::max(ticket.version(), 1U), kVersion));
  }
  return {ticket.instance(), ticket.id(), ticket.address()};
}

}  // namespace tensorferry::protocol
