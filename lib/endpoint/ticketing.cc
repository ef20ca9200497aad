#include "endpoint/ticketing.h"

#include <fmt/core.h>

#include <exception>
#include <utility>
#include <vector>

#include "base/text.h"
#include "endpoint/destination.h"
#include "endpoint/packing.h"
#include "endpoint/receiving.h"
#include "endpoint/source.h"
#include "protocol/codec.h"
#include "protocol/limits.h"

namespace tensorferry::internal {
namespace {

using protocol::Ask;
using Section = Reactor::Section;

// Asks a ticket's owner, and waits for the answer. A failure is thrown.
protocol::Letter Call(Engine& engine, const Target& target, Ask ask, const Patience& timeout) {
  const Destination owner(target, engine.self().group);
  const base::Time deadline = engine.Deadline(timeout);
  const std::string what =
      ask.ticket != 0 ? fmt::format("ticket {}", ask.ticket) : "the key " + base::Quote(ask.key);
  Section section(engine.reactor());
  protocol::Node& node = engine.node();
  protocol::Session* session = nullptr;
  if (!section.WaitUntil(deadline, [&] {
        engine.RequirePhase();
        session = owner.Reach(engine);
        return session != nullptr;
      })) {
    const Error error = owner.Unreached(engine);
    Error(error.code(), fmt::format("cannot ask for {}: {}", what, error.what())).Raise();
  }

  const std::uint64_t call = node.Call(*session, std::move(ask));
  std::optional<protocol::Letter> answer;
  section.WaitUntil(deadline, [&] {
    answer = node.TakeAnswer(call);
    return answer || engine.phase() != Engine::Phase::kOpen;
  });
  if (!answer) {
    node.Abandon(call);
    engine.RequirePhase();
    throw Timeout(fmt::format("{} has not come from {} in time", what, owner.Quoted()));
  }
  if (answer->gap) answer->gap->Raise();
  return std::move(*answer);
}

Target OwnerOf(const protocol::TicketId& ticket) {
  return Peer{.address = ticket.address, .instance = ticket.owner};
}

protocol::Letter AskFor(Engine& engine, const Target& owner, Ask ask, const GetOptions& options) {
  protocol::CheckName("key", ask.key);
  if (options.select.size() > protocol::kMaxTensors) {
    throw InvalidArgument(fmt::format("{} tensors are selected, and the limit is {}",
                                      options.select.size(), protocol::kMaxTensors));
  }
  for (const Selection& selection : options.select)
    protocol::CheckName("tensor name", selection.name);
  ask.select = options.select;
  return Call(engine, owner, std::move(ask), options.timeout);
}

Message Fetch(Engine& engine, const Target& owner, Ask ask, const GetOptions& options) {
  protocol::Letter letter = AskFor(engine, owner, std::move(ask), options);
  if (!letter.parcel.contents) throw Corrupt("the ticket's owner answered a get without a message");
  return OpenLetter(std::move(letter));
}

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
  const protocol::Contents& whole = *grant.parcel.contents;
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
  Packer packer(parts, *contents, engine.crew());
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
  Packer packer(tensors, *contents, engine.crew());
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
  auto slot = SlotInPlace(engine, tensors, contents->layout);
  if (!slot) {
    slot = Stage(engine, tensors, packer, *contents,
                 {.tiers = OwnTiers(engine),
                  .deadline = engine.Deadline(options.timeout),
                  .on_wait = check});
  }
  const memory::Slot* const place = slot.get();
  protocol::Parcel parcel{contents, PayloadOf(std::exchange(slot, nullptr))};
  if (engine.config().checksum) contents->checksum = Checksum(*contents, parcel.payload.data);

  const Section section(engine.reactor());
  require_wanted();
  if (place != nullptr) place->use = {"ticket", options.request_id};
  const std::uint64_t id = engine.node().tickets().Put(std::move(parcel), terms, section.now());
  buffers.Keep();
  return protocol::EncodeTicket({engine.self().instance, id, engine.self().address});
}

Message Get(Engine& engine, std::string_view ticket, const GetOptions& options) {
  const protocol::TicketId id = protocol::DecodeTicket(ticket);
  return Fetch(engine, OwnerOf(id), {.ticket = id.id}, options);
}

Message Get(Engine& engine, const Target& owner, std::string_view key, const GetOptions& options) {
  return Fetch(engine, owner, {.key = std::string(key)}, options);
}

std::optional<Message> TryGet(Engine& engine, const Target& owner, std::string_view key,
                              const GetOptions& options) {
  constexpr Duration kTimeToConnect = std::chrono::milliseconds(20);
  {
    const Destination destination(owner, engine.self().group);
    Section section(engine.reactor());
    engine.RequirePhase();
    if (destination.IsAbsent(engine)) return std::nullopt;
    const auto reached = [&] {
      engine.RequirePhase();
      return destination.Reach(engine) != nullptr;
    };
    if (!section.WaitUntil(
            std::min(engine.Deadline(options.timeout), section.now() + kTimeToConnect), reached))
      return std::nullopt;
  }
  protocol::Letter letter =
      AskFor(engine, owner, {.key = std::string(key), .at_once = true}, options);
  return letter.parcel.contents ? std::optional(OpenLetter(std::move(letter))) : std::nullopt;
}

void Renew(Engine& engine, std::string_view ticket, std::optional<Duration> ttl,
           const Patience& timeout) {
  const protocol::TicketId id = protocol::DecodeTicket(ticket);
  if (ttl) CheckedTtl(*ttl);
  if (id.owner != engine.self().instance) {
    Call(engine, OwnerOf(id), {.verb = Ask::Verb::kRenew, .ticket = id.id, .ttl = ttl}, timeout);
    return;
  }
  const Section section(engine.reactor());
  engine.RequirePhase();
  engine.node().tickets().Renew(id.id, ttl, section.now());
}

void Drop(Engine& engine, std::string_view ticket, const Patience& timeout) {
  const protocol::TicketId id = protocol::DecodeTicket(ticket);
  if (id.owner != engine.self().instance) {
    Call(engine, OwnerOf(id), {.verb = Ask::Verb::kDrop, .ticket = id.id}, timeout);
    return;
  }
  const Section section(engine.reactor());
  engine.RequirePhase();
  engine.node().tickets().Drop(id.id, section.now());
}

void ServeGrant(Engine& engine, protocol::Grant grant) {
  const Directory::Entry* reader = engine.directory().Find(grant.reader);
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
  engine.strands().Post(
      strand, [&engine, grant = std::move(grant), restage, checksum, request]() mutable {
        std::optional<Error> failure;
        try {
          if (restage) Restage(engine, grant, request);
          if (checksum) {
            auto contents = std::make_shared<protocol::Contents>(*grant.parcel.contents);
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
