#include "simulation/model/worker.h"

#include <utility>

namespace tensorferry::simulation {
namespace {

using protocol::Session;

constexpr std::uint64_t kWordBytes = sizeof(std::uint64_t);

std::int64_t PickWords(World& world) {
  constexpr std::uint64_t kEmbedded = protocol::kMaxEmbeddedBytes / kWordBytes;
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

std::shared_ptr<protocol::MessageHeader> Worker::NewContents(const std::string& request_id) {
  const std::string tag = std::to_string(++board_.last_tag);
  auto contents = std::make_shared<protocol::MessageHeader>(
      protocol::MessageHeader{request_id, tag, tag, protocol::Layout(1)});
  contents->layout.Add("t", kUInt64, std::array{PickWords(world_)});
  return contents;
}

Payload Worker::Stage(const protocol::MessageHeader& contents) {
  Payload slot = process_.arena().Reserve(contents.layout.end());
  Paint(slot, TagOf(contents));
  return slot;
}

void Worker::Send(const std::vector<PeerId>& to, const std::string& request_id, Duration ttl) {
  if (node().Cancellation(request_id)) return;
  const auto contents = NewContents(request_id);
  std::map<PeerId, std::uint64_t> epochs;
  for (const PeerId peer : to) {
    Session* session = process_.Usable(peer);
    if (session == nullptr || epochs.contains(peer)) continue;
    if (session->credit().Admits(contents->Cost(), session->profile().inbox_max)) {
      session->credit().Take(contents->Cost());
      epochs[peer] = session->epoch();
    } else {
      world_.Count("no credit");
      session->RequestAck();
    }
  }
  const bool accepted = world_.Percent(30) || (to.size() > 1 && !epochs.empty());
  for (const PeerId peer : std::set(to.begin(), to.end())) {
    if (accepted && !epochs.contains(peer)) Fail(peer, *contents, Timeout("it could not be sent"));
  }
  if (epochs.empty()) return;
  const protocol::Parcel parcel{contents, Stage(*contents)};
  if (world_.Percent(70)) return Post(epochs, parcel, ttl, accepted);
  process_.At(world_.now() + world_.UpTo(20ms),
              [this, epochs, parcel, ttl, accepted] { Post(epochs, parcel, ttl, accepted); });
}

void Worker::Fail(PeerId to, const protocol::MessageHeader& contents, const Error& error) {
  Session* session = node().Find(to);
  // An endpoint keeps its gaps until the session has come up.
  if (session == nullptr || !process_.HasBeenUp(to)) return;
  if (process_.state() != Process::State::kOpen) return;
  ledger_.OnFailed(process_.id(), to, contents);
  node().Send(*session, protocol::FailedSend{contents.request_id, contents.key, error});
}

void Worker::Post(const std::map<PeerId, std::uint64_t>& epochs, const protocol::Parcel& parcel,
                  Duration ttl, bool accepted) {
  const protocol::MessageHeader& contents = *parcel.contents;
  for (const auto& [peer, epoch] : epochs) {
    Session* session = node().Find(peer, epoch);
    if (session == nullptr) continue;
    if (process_.Usable(peer) == nullptr || node().Cancellation(contents.request_id)) {
      session->credit().Refund(contents.Cost());
      if (accepted) Fail(peer, contents, PeerLost("it was given up while being staged"));
      continue;
    }
    protocol::Post post = process_.Address(peer, parcel, epochs.size() == 1);
    world_.Trace("{} sends message {} of request '{}' to {}: {} bytes{}", process_.id(),
                 contents.key, contents.request_id, peer, parcel.payload.size,
                 post.loan ? ", lent" : "");
    post.ttl = ttl;
    post.on_outcome = ledger_.OnSent(process_.id(), peer, post);
    ledger_.OnPosted(process_.id(), node().Send(*session, std::move(post)));
    if (world_.Percent(20)) session->RequestAck();
  }
}

void Worker::Receive() {
  if (world_.Percent(50)) {
    while (Take({}) && world_.Percent(70)) continue;
    return;
  }
  Take({.request_id = world_.Pick(kRequests)});
}

bool Worker::Take(const protocol::Filter& filter) {
  auto letter = node().Take(filter);
  if (letter && !letter->gap && world_.Percent(10)) {
    world_.Count("receive interrupted");
    node().PutBack(std::move(*letter));
    letter = node().Take(filter);
  }
  if (!letter) return false;
  world_.Trace("{} takes {} from {} {}", process_.id(), letter->parcel.contents->Describe(),
               letter->sender->instance, letter->gap ? letter->gap->what() : "");
  ledger_.OnTaken(process_.id(), *letter);
  if (!letter->gap) Hold(*letter);
  return true;
}

// Whatever may be written to is, so that any other reader of it would notice.
void Worker::Hold(const protocol::InboundMessage& letter) {
  View view{letter.parcel.payload, TagOf(*letter.parcel.contents)};
  world_.Require(Shows(view.payload, view.tag), "promise 1: payload {} changed in the inbox of {}",
                 view.tag, process_.id());
  if (letter.writable) Paint(view.payload, view.tag = ++board_.last_tag);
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
  node().Cancel(request_id);
}

void Worker::Discard() {
  const std::string& request_id = world_.Pick(kRequests);
  world_.Trace("{} discards '{}'", process_.id(), request_id);
  if (node().Discard(request_id) != 0) world_.Count("discarded");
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
