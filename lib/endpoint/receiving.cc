#include "endpoint/receiving.h"

#include <fmt/core.h>

#include <utility>

#include "base/text.h"
#include "endpoint/access.h"
#include "endpoint/destination.h"
#include "endpoint/packing.h"

namespace tensorferry::internal {
namespace {

// `since` is the directory's clock at the start of the receive.
void RequireSender(Engine& engine, const Destination& sender, const Directory::Match& match,
                   std::uint64_t since) {
  const Directory::Departure* loss = nullptr;
  if (sender.instance() == 0) {
    loss = engine.directory().TakeLoss(match, since);
    if (loss == nullptr) return;
  } else {
    const protocol::Session* session = engine.node().Find(sender.instance());
    if (session != nullptr && session->state() != protocol::PeerState::kLost) return;
    loss = engine.directory().FindDeparture(match);
  }
  throw PeerLost(fmt::format("nothing more has come from {}, which {}", sender.Quoted(),
                             loss != nullptr ? loss->why : "has gone"));
}

std::string DescribeFilter(const RecvOptions& options, const std::optional<Destination>& sender) {
  std::string text = "no message";
  if (options.request_id) text += " of request " + base::Quote(*options.request_id);
  if (options.key) text += " with key " + base::Quote(*options.key);
  if (sender) text += " from " + sender->Quoted();
  return text;
}

}  // namespace

Message OpenLetter(protocol::Letter letter) {
  if (letter.gap) letter.gap->Raise();
  const protocol::Contents& contents = *letter.parcel.contents;
  if (contents.checksum && *contents.checksum != Checksum(contents, letter.parcel.payload.data)) {
    throw Corrupt(fmt::format("{} from {} fails its checksum, on the path {}", contents.Describe(),
                              base::Quote(letter.sender->name), ToString(letter.path)));
  }
  return Access::MakeMessage(
      {std::move(letter.sender), std::move(letter.parcel), letter.path, letter.writable});
}

std::optional<Message> Receive(Engine& engine, const RecvOptions& options, base::Time deadline,
                               bool must_have) {
  protocol::Filter filter{.request_id = options.request_id, .key = options.key};
  std::optional<Destination> sender;
  if (options.sender) {
    sender.emplace(*options.sender, engine.self().group);
    filter.sender_name = sender->name();
    filter.sender = [&](const Peer& peer) { return sender->Matches(engine, peer); };
  }
  std::optional<protocol::Letter> letter;
  {
    Reactor::Section section(engine.reactor());
    protocol::Node& node = engine.node();
    const std::uint64_t since = engine.directory().clock();
    section.WaitUntil(deadline, [&] {
      engine.RequirePhase();
      if (const auto cancelled =
              filter.request_id ? node.Cancellation(*filter.request_id) : std::nullopt) {
        cancelled->Raise();
      }
      letter = node.Take(filter);
      if (!letter && sender) RequireSender(engine, *sender, filter.sender, since);
      return letter.has_value();
    });
    if (!letter && must_have) {
      throw Timeout(fmt::format("{} reached {} within {}; {}", DescribeFilter(options, sender),
                                base::Quote(engine.self().name),
                                base::FormatDuration(options.timeout.value_or(Duration::zero())),
                                node.inbox().Describe()));
    }
  }
  if (!letter) return std::nullopt;
  return OpenLetter(std::move(*letter));
}

}  // namespace tensorferry::internal
