#include "endpoint/tickets/ticketing.h"

#include <fmt/core.h>

#include <exception>
#include <utility>
#include <vector>

#include "base/interrupt.h"
#include "base/text.h"
#include "device/device_segment.h"
#include "endpoint/tickets/ticket_call.h"
#include "protocol/codec.h"

namespace tensorferry::internal {
namespace {

using Verb = protocol::TicketRequest::Verb;

void Reply(TicketContext& context, protocol::Grant& grant) TF_LOCKED {
  protocol::Session* session =
      context.state.phase < Phase::kStopping ? context.finder.Usable(grant.reader) : nullptr;
  if (session == nullptr || session->epoch() != grant.epoch) {
    return context.replies.Deny(grant,
                                PeerLost("the ticket's owner lost touch with this endpoint"));
  }
  protocol::Region payload = std::exchange(grant.payload, {});
  const std::uint64_t size = grant.header->layout.end();
  if (context.channels.RouteTo(grant.reader)->TakesScratch(size)) {
    // It is small enough to go as a copy, so the reader need not hold the slot.
    payload = payload.Contiguous(0, size);
    payload.origin = protocol::Origin::kScratch;
  }
  context.replies.Reply(*session, grant,
                        context.offerer.Prepare(grant.reader, {grant.header, std::move(payload)},
                                                grant.exclusive, {}, base::Clock::now(), nullptr));
}

std::optional<int> GpuOf(const protocol::Region& payload) {
  if (payload.kind != protocol::MemoryKind::kDevice) return std::nullopt;
  return device::DeviceSegment::Containing(payload.data)->ordinal();
}

// With `on_full: wait`, the arena may be full of tickets that only such gets would free, so after a
// moment the heap serves. Empty if neither has room, or if the arena may spill anyway.
protocol::Region RoomPastAFullArena(Stager& stager, const protocol::MessageHeader& header,
                                    memory::Request request) {
  constexpr Duration kWaitForArena = std::chrono::milliseconds(50);
  if (!stager.gives_room_in_order() || !request.tiers.heap) return {};
  request.deadline = std::min(request.deadline, base::Clock::now() + kWaitForArena);
  try {
    return stager.Reserve(header, request);
  } catch (const Exhausted&) {
    return stager.TryReserveOnHeap(header.layout.end());
  } catch (const Timeout&) {
    return {};  // A segment is on its way.
  }
}

// Copies the grant's tensors, with no gaps, to where its reader can reach them.
void Restage(Stager& stager, protocol::Grant& grant, const memory::Request& request, bool on_gpu) {
  const protocol::MessageHeader& whole = *grant.header;
  std::vector<TensorRef> parts;
  for (std::size_t i = 0; i < whole.layout.size(); ++i) {
    const protocol::Layout::Item item = whole.layout[i];
    parts.push_back({std::string(item.name),
                     grant.payload.At(item.offset),
                     item.dtype,
                     {item.shape.begin(), item.shape.end()}});
  }
  if (const std::optional<int> gpu = GpuOf(grant.payload)) {
    for (TensorRef& part : parts) {
      part.device = device::IdleStream(*gpu);
      part.owner = grant.payload.keep;
    }
  }
  for (const protocol::TensorCut& cut : grant.cuts) {
    TensorRef& part = parts[cut.index];
    part.data = static_cast<const std::byte*>(part.data) + cut.offset;
    part.shape = cut.shape;
    part.strides = cut.strides;
  }
  const auto header = Describe(parts, whole.request_id, whole.key, whole.meta);
  header->checksum = whole.checksum;
  Packer packer = stager.NewPacker(parts, *header);
  const protocol::Region room =
      on_gpu ? protocol::Region() : RoomPastAFullArena(stager, *header, request);
  if (room.size != 0) packer.Pack(parts, room, {request.deadline, request.on_wait});
  grant.payload = room.size != 0 ? room : stager.Stage(parts, packer, *header, request, on_gpu);
  grant.header = header;
}

// Closes the gaps between the selected rows with no copy, by making each tensor's a run of the
// payload. False if they would need padding.
bool JoinSelectedRows(protocol::Grant& grant) {
  auto header = std::make_shared<protocol::MessageHeader>(*grant.header);
  const protocol::Layout& rows = grant.header->layout;
  header->layout = protocol::Layout(rows.size());
  std::vector<protocol::Region> runs;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const protocol::Layout::Item item = rows[i];
    header->layout.Add(item.name, item.dtype, item.shape);
    if (item.nbytes != 0) runs.push_back(grant.payload.RunFrom(item.offset, item.nbytes));
  }
  if (runs.empty() || header->layout.end() != rows.nbytes()) return false;
  grant.payload = protocol::Region::Join(runs);
  grant.header = std::move(header);
  return true;
}

void AddChecksum(protocol::Grant& grant) {
  auto header = std::make_shared<protocol::MessageHeader>(*grant.header);
  header->checksum = Checksum(*header, grant.payload);
  grant.header = std::move(header);
}

}  // namespace

std::string Put(TicketContext& context, TensorList tensors, const PutOptions& options) {
  const EndpointState& state = context.state;
  if (options.readers == 0U) throw InvalidArgument("a ticket needs at least one reader");
  if (options.replace && !options.key) throw InvalidArgument("a put that replaces needs a key");
  const std::vector<std::string>& names = options.reader_names;
  for (const std::string& name : names) protocol::CheckName("reader's name", name);
  const protocol::Tickets::Terms terms{options.key.has_value(),
                                       names.empty() ? options.readers : std::nullopt,
                                       state.Ttl(options.ttl),
                                       {names.begin(), names.end()},
                                       options.replace};
  const auto header = Describe(tensors, options.request_id, options.key.value_or(""), options.meta);
  Packer packer = context.stager.NewPacker(tensors, *header);
  BufferClaim buffers(tensors);
  const auto require_wanted = [&]() TF_LOCKED {
    state.RequirePhase();
    if (const auto cancelled = context.requests.Cancellation(options.request_id))
      cancelled->Raise();
  };
  const auto check = [&] {
    const EventLoop::Lock lock(context.loop);
    require_wanted();
  };
  check();
  const base::Time deadline = state.Deadline(options.timeout);
  protocol::Region payload = context.stager.FindInPlace(tensors, header->layout);
  if (payload.slot == nullptr) {
    payload = context.stager.Stage(
        tensors, packer, *header,
        {.tiers = context.stager.own_tiers(), .deadline = deadline, .on_wait = check},
        !state.config.checksum);
  }
  if (state.config.checksum) header->checksum = Checksum(*header, payload);
  base::Interrupt::CheckLast();

  EventLoop::Lock lock(context.loop);
  protocol::Tickets& tickets = context.tickets;
  if (!lock.WaitUntil(deadline, [&]() TF_LOCKED {
        require_wanted();
        return tickets.size() == 0 ||
               tickets.descriptor_bytes() + header->DescriptorBytes() <= state.descriptor_limit();
      })) {
    throw Exhausted(fmt::format(
        "cannot put {}: the tickets of {} hold {} of meta and tables, and the limit is {} "
        "(heap.max)",
        header->Describe(), base::Quote(state.self.name),
        base::FormatBytes(tickets.descriptor_bytes()),
        base::FormatBytes(state.descriptor_limit())));
  }
  if (payload.slot != nullptr) MarkUse(payload, {"ticket", options.request_id});
  const std::uint64_t id = tickets.Put({header, std::move(payload)}, terms, lock.now());
  buffers.Keep();
  return protocol::EncodeTicket({state.self.instance, id, state.self.address});
}

void Renew(TicketContext& context, std::string_view ticket, std::optional<Duration> ttl,
           std::optional<Duration> timeout) {
  const protocol::TicketId id = protocol::DecodeTicket(ticket);
  if (ttl) context.state.Ttl(ttl);
  if (id.owner != context.state.self.instance) {
    return TicketCall(context.reader, ticket, {.verb = Verb::kRenew, .ttl = ttl})
        .AwaitAnswer(context.state.Deadline(timeout));
  }
  const EventLoop::Lock lock(context.loop);
  context.state.RequirePhase();
  context.tickets.Renew(id.id, ttl, lock.now());
}

void Drop(TicketContext& context, std::string_view ticket, std::optional<Duration> timeout) {
  const protocol::TicketId id = protocol::DecodeTicket(ticket);
  if (id.owner != context.state.self.instance) {
    return TicketCall(context.reader, ticket, {.verb = Verb::kDrop})
        .AwaitAnswer(context.state.Deadline(timeout));
  }
  EventLoop::Lock lock(context.loop);
  lock.Changed();  // A put may be waiting for the room.
  context.state.RequirePhase();
  context.tickets.Drop(id.id, lock.now());
}

void ServeGrant(TicketContext& context, protocol::Grant grant) {
  const channel::Route* route = context.channels.RouteTo(grant.reader);
  if (route == nullptr) return Reply(context, grant);
  const protocol::Region& payload = grant.payload;
  const bool has_bytes = payload.size != 0;
  if (has_bytes && !route->Best()) {
    return context.replies.Deny(
        grant,
        ConfigError(
            "no path from the ticket's owner is allowed by both sides' `paths` and `channels`"));
  }
  // If the reader has to fetch it, a selection in place would drag along all that lies before it.
  const std::optional<int> gpu = GpuOf(payload);
  const bool on_gpu = gpu && grant.header->layout.nbytes() >= device::DeviceArena::kLeastBytes &&
                      context.channels.TakesFromGpu(grant.reader, *gpu);
  const auto choice = gpu && !on_gpu ? std::nullopt : route->Choose({payload.size, payload.kind});
  const bool restage =
      !grant.cuts.empty() ||
      (has_bytes && (!choice || (grant.partial && !choice->channel->traits().lends &&
                                 !JoinSelectedRows(grant))));
  const bool checksum = route->checksum && !grant.header->checksum;
  if (!restage && !checksum) return Reply(context, grant);

  // The deadline runs from now, so that grants cannot pile up behind one that finds no room.
  const memory::Request request{.tiers = TiersFor(*route, grant.header->layout.nbytes()),
                                .deadline = context.state.Deadline({}),
                                .on_wait = [&context, reader = grant.reader] {
                                  const EventLoop::Lock lock(context.loop);
                                  if (context.finder.Usable(reader) == nullptr)
                                    throw PeerLost("the reader has been lost");
                                }};
  const std::string queue = fmt::format("serve {}", grant.reader);
  context.task_queues.Post(
      queue, [&context, grant = std::move(grant), restage, on_gpu, checksum, request]() mutable {
        std::optional<Error> failure;
        try {
          if (restage) Restage(context.stager, grant, request, on_gpu);
          if (checksum) AddChecksum(grant);
        } catch (const DeviceError& error) {
          failure = error;
        } catch (const std::exception& error) {
          failure = Exhausted(error.what());
        }
        const EventLoop::Lock lock(context.loop);
        failure ? context.replies.Deny(grant, *failure) : Reply(context, grant);
      });
}

}  // namespace tensorferry::internal
