#include "simulation/model/worker.h"

#include <utility>

#include "channel/embedded/embedded_channel.h"

namespace tensorferry::simulation {
namespace {

using protocol::Session;

constexpr std::uint64_t kWordBytes = sizeof(std::uint64_t);

std::int64_t PickWords(World& world) {
  constexpr std::uint64_t kEmbedded = channel::kMaxEmbeddedBytes / kWordBytes;
  constexpr std::uint64_t kChunk = protocol::kChunkBytes / kWordBytes;
  constexpr std::array<std::uint64_t, 10> kWords = {
      0,    1,      100,        kEmbedded,      kEmbedded + 1,
      5000, kChunk, kChunk + 1, 5 * kChunk / 2, kLargestPayload / kWordBytes};
  return static_cast<std::int64_t>(world.Pick(kWords));
}

}  // namespace

Worker::Worker(const Setting& setting, Board& board, PeerId id, std::string name,
               std::uint64_t machine)
    : world_(setting.world),
      ledger_(setting.ledger),
      board_(board),
      process_(setting, id, std::move(name), machine) {}

std::shared_ptr<protocol::MessageHeader> Worker::NewHeader(const std::string& request_id) {
  if (!is_in_burst_ || world_.Percent(15)) last_words_ = PickWords(world_);
  const std::string tag = std::to_string(++board_.last_tag);
  auto header = std::make_shared<protocol::MessageHeader>(
      protocol::MessageHeader{request_id, tag, tag, protocol::Layout(1)});
  header->layout.Add("t", kUInt64, std::array{last_words_});
  return header;
}

Region Worker::Stage(const protocol::MessageHeader& header) {
  Region slot = process_.arena().Reserve(header.layout.end());
  Paint(slot, TagOf(header));
  return slot;
}

void Worker::SendBurst(const std::vector<PeerId>& to, Duration ttl) {
  is_in_burst_ = true;
  for (std::uint64_t more = 4 + world_.Below(8); more > 0; --more)
    Send(to, world_.Pick(kRequests), ttl);
  is_in_burst_ = false;
  if (world_.Percent(50)) node().context.bursts.End();
}

void Worker::Send(const std::vector<PeerId>& to, const std::string& request_id, Duration ttl) {
  if (node().requests.Cancellation(request_id)) return;
  const auto header = NewHeader(request_id);
  std::map<PeerId, std::uint64_t> epochs;
  for (const PeerId peer : to) {
    Session* session = process_.Usable(peer);
    if (session == nullptr || epochs.contains(peer)) continue;
    if (session->outbox().credit().Admits(header->Cost())) {
      session->outbox().credit().Take(header->Cost());
      epochs[peer] = session->epoch();
    } else {
      world_.Count("no credit");
      session->RequestAck();
    }
  }
  const bool accepted = world_.Percent(30) || (to.size() > 1 && !epochs.empty());
  for (const PeerId peer : std::set(to.begin(), to.end())) {
    if (accepted && !epochs.contains(peer)) Fail(peer, *header, Timeout("it could not be sent"));
  }
  if (epochs.empty()) return;
  if (to.size() == 1 && header->layout.end() != 0 && world_.Percent(20))
    return SendProvisionally(to[0], header, ttl, accepted);
  const protocol::StagedMessage staged{header, Stage(*header)};
  if (world_.Percent(70)) return SendStaged(epochs, staged, ttl, accepted);
  process_.At(world_.now() + world_.UpTo(20ms),
              [this, epochs, staged, ttl, accepted] { SendStaged(epochs, staged, ttl, accepted); });
}

// The offer goes first, the bytes are staged later, and later still the send commits or raises.
void Worker::SendProvisionally(PeerId to, std::shared_ptr<protocol::MessageHeader> header,
                               Duration ttl, bool accepted) {
  Session& session = *node().sessions.Find(to);
  const Region slot = process_.arena().Reserve(header->layout.end());
  const auto offer = process_.remote_reads().MakeProvisionalOffer(to, {&slot, 1});
  const std::uint64_t seq =
      session.outbox().OfferProvisionally(offer, slot.size, header->request_id);
  world_.Trace("{} offers message {} to {} provisionally, as entry {}", process_.id(), header->key,
               to, seq);
  const Time staged_at = world_.now() + world_.UpTo(world_.Percent(10) ? 2 * kPeerTimeout : 10ms);
  const bool raises = !accepted && board_.is_stormy && world_.Percent(30);
  if (!raises || world_.Percent(50)) {
    process_.At(staged_at, [slot, offer, tag = TagOf(*header)] {
      Paint(slot, tag);
      offer->OnStaged(slot.size);
    });
  }
  ++provisional_sends_;
  process_.At(staged_at + world_.UpTo(20ms), [=, this, epoch = session.epoch()] {
    --provisional_sends_;
    Session* same = node().sessions.Find(to, epoch);
    if (same == nullptr) return;
    if (!raises && process_.Usable(to) != nullptr &&
        !node().requests.Cancellation(header->request_id)) {
      world_.Count("provisional offer committed");
      return SendDescriptor(*same, {.header = header, .offer = offer, .ttl = ttl, .commits = seq});
    }
    world_.Count("provisional offer retracted");
    same->outbox().Retract(seq);
    same->outbox().credit().Refund(header->Cost());
    if (accepted) Fail(to, *header, PeerLost("it was given up while being staged"));
  });
}

void Worker::Fail(PeerId to, const protocol::MessageHeader& header, const Error& error) {
  Session* session = node().sessions.Find(to);
  // An endpoint keeps its gaps until the session has come up.
  if (session == nullptr || !process_.HasBeenUp(to)) return;
  if (process_.state() != Process::State::kOpen) return;
  ledger_.OnFailed(process_.id(), to, header);
  node().requests.Send(*session, protocol::FailedSend{header.request_id, header.key, error});
}

void Worker::SendStaged(const std::map<PeerId, std::uint64_t>& epochs,
                        const protocol::StagedMessage& staged, Duration ttl, bool accepted) {
  const protocol::MessageHeader& header = *staged.header;
  for (const auto& [peer, epoch] : epochs) {
    Session* session = node().sessions.Find(peer, epoch);
    if (session == nullptr) continue;
    if (process_.Usable(peer) == nullptr || node().requests.Cancellation(header.request_id)) {
      session->outbox().credit().Refund(header.Cost());
      if (accepted) Fail(peer, header, PeerLost("it was given up while being staged"));
      continue;
    }
    protocol::OutboundMessage message = process_.Prepare(peer, staged, epochs.size() == 1);
    message.ttl = ttl;
    SendDescriptor(*session, std::move(message));
  }
}

void Worker::SendDescriptor(Session& session, protocol::OutboundMessage message) {
  const protocol::MessageHeader& header = *message.header;
  world_.Trace("{} sends message {} of request '{}' to {}: {} bytes, {}", process_.id(), header.key,
               header.request_id, session.id(), header.layout.end(), message.offer->channel());
  message.on_outcome = ledger_.OnSent(process_.id(), session.id(), message);
  ledger_.OnPosted(process_.id(), node().requests.Send(session, std::move(message)));
  if (world_.Percent(20)) session.RequestAck();
}

void Worker::Receive() {
  if (world_.Percent(50)) {
    while (Take({}) && world_.Percent(70)) continue;
    return;
  }
  Take({.request_id = world_.Pick(kRequests)});
}

bool Worker::Take(const protocol::Filter& filter) {
  auto message = node().receive_queue.Take(filter);
  if (message && !message->gap && world_.Percent(10)) {
    world_.Count("receive interrupted");
    node().receive_queue.PutBack(std::move(*message));
    message = node().receive_queue.Take(filter);
  }
  if (!message) return false;
  world_.Trace("{} takes {} from {} {}", process_.id(), message->header->Describe(),
               message->sender->instance, message->gap ? message->gap->what() : "");
  ledger_.OnTaken(process_.id(), *message);
  if (!message->gap) Hold(*message);
  return true;
}

// Whatever may be written to is, so that any other reader of it would notice.
void Worker::Hold(const protocol::InboundMessage& message) {
  View view{message.payload, TagOf(*message.header)};
  world_.Require(Shows(view.payload, view.tag), "promise 1: payload {} changed in the inbox of {}",
                 view.tag, process_.id());
  if (message.writable) Paint(view.payload, view.tag = ++board_.last_tag);
  views_.push_back(std::move(view));
}

void Worker::ReleaseView() {
  if (views_.empty()) return;
  View& view = world_.Pick(views_);
  world_.Require(Shows(view.payload, view.tag), "promise 1: payload {} changed under {}", view.tag,
                 process_.id());
  std::swap(view, views_.back());
  views_.pop_back();
}

void Worker::Cancel() {
  const std::string& request_id = world_.Pick(kRequests);
  world_.Trace("{} cancels '{}'", process_.id(), request_id);
  node().coordinator.Cancel(request_id);
}

void Worker::Discard() {
  const std::string& request_id = world_.Pick(kRequests);
  world_.Trace("{} discards '{}'", process_.id(), request_id);
  if (node().receive_queue.Discard(request_id) != 0) world_.Count("discarded");
  ledger_.OnUnwanted(process_.id(), request_id);
}

void Worker::Crash() {
  process_.Crash();
  views_.clear();
}

void Worker::Tidy() {
  if (process_.paused()) return;
  process_.Step([this] {
    while (Take({})) continue;
    std::erase_if(calls_, [this](const auto& entry) { return TakeAnswer(entry.first); });
  });
  while (!views_.empty()) ReleaseView();
}

}  // namespace tensorferry::simulation
