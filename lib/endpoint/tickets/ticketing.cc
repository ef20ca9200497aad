#include "endpoint/tickets/ticketing.h"

#include <fmt/core.h>

#include <exception>
#include <utility>
#include <vector>

#include "base/interrupt.h"
#include "base/text.h"
#include "endpoint/send/source.h"
#include "endpoint/tensors/packing.h"
#include "endpoint/tickets/ticket_call.h"
#include "protocol/codec.h"

namespace tensorferry::internal {
namespace {

using protocol::Ask;
using Section = EventLoop::Section;

// Every ticket's payload is a whole slot, or nothing.
std::shared_ptr<memory::Slot> SlotOf(const protocol::Parcel& parcel) {
  return std::static_pointer_cast<memory::Slot>(parcel.payload.keep);
}

void Reply(Engine& engine, protocol::Grant& grant) {
  protocol::Session* session =
      engine.phase() < Engine::Phase::kStopping ? engine.Usable(grant.reader) : nullptr;
  if (session == nullptr || session->epoch() != grant.epoch) {
    return engine.node().Deny(grant, PeerLost("the ticket's owner lost touch with this endpoint"));
  }
  const bool embeds =
      engine.directory().Find(grant.reader)->route.Embeds(grant.parcel.contents->layout.end());
  const auto slot = embeds ? nullptr : SlotOf(grant.parcel);
  engine.node().Reply(*session, grant,
                      engine.Address(grant.reader, std::exchange(grant.parcel, {}), slot.get(),
                                     grant.exclusive, engine.node().now(), nullptr));
}

// Copies the grant's tensors, with no gaps, to where its reader can reach them.
void Restage(Engine& engine, protocol::Grant& grant, const memory::Request& request) {
  const protocol::MessageHeader& whole = *grant.parcel.contents;
  std::vector<TensorRef> parts;
  for (std::size_t i = 0; i < whole.layout.size(); ++i) {
    const protocol::Layout::Item item = whole.layout[i];
    parts.push_back({std::string(item.name),
                     grant.parcel.payload.data + item.offset,
                     item.dtype,
                     {item.shape.begin(), item.shape.end()}});
  }
  const auto contents = Describe(parts, whole.request_id, whole.key, whole.meta);
  contents->checksum = whole.checksum;
  Packer packer(parts, *contents, engine.copier());
  const auto slot = Stage(engine, parts, packer, *contents, request);
  grant.parcel = {contents, PayloadOf(slot)};
}

}  // namespace

std::string Put(Engine& engine, TensorList tensors, const PutOptions& options) {
  if (options.readers == 0U) throw InvalidArgument("a ticket needs at least one reader");
  const protocol::Tickets::Terms terms{options.key.has_value(), options.readers,
                                       CheckedTtl(options.ttl.value_or(engine.config().ttl))};
  const auto contents =
      Describe(tensors, options.request_id, options.key.value_or(""), options.meta);
  Packer packer(tensors, *contents, engine.copier());
  BufferClaim buffers(tensors);
  const auto require_wanted = [&] {
    engine.RequirePhase();
    if (const auto cancelled = engine.node().Cancellation(options.request_id)) cancelled->Raise();
  };
  const auto check = [&] {
    const Section section(engine.reactor());
    require_wanted();
  };
  check();
  const base::Time deadline = engine.Deadline(options.timeout);
  auto slot = SlotInPlace(engine, tensors, contents->layout);
  if (!slot) {
    slot = Stage(engine, tensors, packer, *contents,
                 {.tiers = OwnTiers(engine), .deadline = deadline, .on_wait = check});
  }
  const memory::Slot* const place = slot.get();
  protocol::Parcel parcel{contents, PayloadOf(std::exchange(slot, nullptr))};
  if (engine.config().checksum) contents->checksum = Checksum(*contents, parcel.payload.data);

  base::Interrupt::CheckLast();

  Section section(engine.reactor());
  const protocol::Tickets& tickets = engine.node().tickets();
  if (!section.WaitUntil(deadline, [&] {
        require_wanted();
        return tickets.size() == 0 || tickets.descriptor_bytes() + contents->DescriptorBytes() <=
                                          engine.descriptor_limit();
      })) {
    throw Exhausted(
        fmt::format("cannot put {}: the tickets of {} hold {} of meta and tables, and the limit is "
                    "{} (heap.max)",
                    contents->Describe(), base::Quote(engine.self().name),
                    base::FormatBytes(tickets.descriptor_bytes()),
                    base::FormatBytes(engine.descriptor_limit())));
  }
  if (place != nullptr) place->use = {"ticket", options.request_id};
  const std::uint64_t id = engine.node().tickets().Put(std::move(parcel), terms, section.now());
  buffers.Keep();
  return protocol::EncodeTicket({engine.self().instance, id, engine.self().address});
}

void Renew(Engine& engine, std::string_view ticket, std::optional<Duration> ttl,
           std::optional<Duration> timeout) {
  const protocol::TicketId id = protocol::DecodeTicket(ticket);
  if (ttl) CheckedTtl(*ttl);
  if (id.owner != engine.self().instance) {
    return TicketCall(engine, ticket, {.verb = Ask::Verb::kRenew, .ttl = ttl})
        .AwaitAnswer(engine.Deadline(timeout));
  }
  const Section section(engine.reactor());
  engine.RequirePhase();
  engine.node().tickets().Renew(id.id, ttl, section.now());
}

void Drop(Engine& engine, std::string_view ticket, std::optional<Duration> timeout) {
  const protocol::TicketId id = protocol::DecodeTicket(ticket);
  if (id.owner != engine.self().instance) {
    return TicketCall(engine, ticket, {.verb = Ask::Verb::kDrop})
        .AwaitAnswer(engine.Deadline(timeout));
  }
  Section section(engine.reactor());
  section.Changed();  // A put may be waiting for the room.
  engine.RequirePhase();
  engine.node().tickets().Drop(id.id, section.now());
}

void ServeGrant(Engine& engine, protocol::Grant grant) {
  const PeerTable::Entry* reader = engine.directory().Find(grant.reader);
  if (reader == nullptr) return Reply(engine, grant);
  const Route& route = reader->route;
  const auto slot = SlotOf(grant.parcel);
  const auto path = slot ? route.PathFrom(slot->tier) : Path::kInline;
  if (slot && !route.best()) {
    return engine.node().Deny(
        grant, ConfigError("no path from the ticket's owner is allowed by both `paths` settings"));
  }
  // Inline, a selection in place would drag along all that lies before it.
  const bool restage = slot && (!path || (grant.partial && path == Path::kInline));
  const bool checksum = route.checksum && !grant.parcel.contents->checksum;
  if (!restage && !checksum) return Reply(engine, grant);

  // The deadline runs from now, so that grants cannot pile up behind one that finds no room.
  const memory::Request request{.tiers = route.Tiers(),
                                .deadline = engine.Deadline({}),
                                .on_wait = [&engine, reader = grant.reader] {
                                  const Section section(engine.reactor());
                                  if (engine.Usable(reader) == nullptr)
                                    throw PeerLost("the reader has been lost");
                                }};
  const std::string strand = fmt::format("serve {}", grant.reader);
  engine.task_queues().Post(
      strand, [&engine, grant = std::move(grant), restage, checksum, request]() mutable {
        std::optional<Error> failure;
        try {
          if (restage) Restage(engine, grant, request);
          if (checksum) {
            auto contents = std::make_shared<protocol::MessageHeader>(*grant.parcel.contents);
            contents->checksum = Checksum(*contents, grant.parcel.payload.data);
            grant.parcel.contents = std::move(contents);
          }
        } catch (const std::exception& error) {
          failure = Exhausted(error.what());
        }
        const Section section(engine.reactor());
        failure ? engine.node().Deny(grant, *failure) : Reply(engine, grant);
      });
}

}  // namespace tensorferry::internal
