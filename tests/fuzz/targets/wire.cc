// A real Node with real channels, whose peer says anything at all.

#include "fuzz/targets/wire.h"

#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include "base/check.h"
#include "channel/channel_set.h"
#include "channel/chunked/chunked_channel.h"
#include "channel/embedded/embedded_channel.h"
#include "fuzz/targets/target.h"
#include "protocol/codec.h"
#include "protocol/limits.h"
#include "protocol/node.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::fuzz {
namespace {

using protocol::PeerId;
using protocol::Region;
using protocol::Session;

constexpr std::uint64_t kRoom = 3 * protocol::kChunkBytes;

// Every payload lies at the end of one block, so the sanitizer sees any read past it.
Region Bytes(std::uint64_t size) {
  static const auto kBlock = std::make_shared<std::vector<std::byte>>(kRoom);
  TF_CHECK(size <= kRoom);
  return {kBlock, kBlock->data() + kRoom - size, size};
}

protocol::StagedMessage NewStaged(std::int64_t rows) {
  auto header = std::make_shared<protocol::MessageHeader>(
      protocol::MessageHeader{"r", "k", "", protocol::Layout(2)});
  header->layout.Add("packed", DType{17, 4}, std::array<std::int64_t, 2>{3, 3});
  header->layout.Add("t", kUInt8, std::array<std::int64_t, 2>{rows, kKiB});
  return {header, Bytes(header->layout.end())};
}

void RequireInside(const Region& part) {
  const Region block = Bytes(kRoom);
  TF_CHECK(part.data >= block.data && part.size <= kRoom &&
           part.data + part.size <= block.data + kRoom);
}

// Stands in for the channels that need a real machine. The descriptor's first byte says what to do.
class ScriptedChannel final : public channel::Channel {
 public:
  explicit ScriptedChannel(channel::Host& host)
      : Channel({.name = "scripted", .needs_confirmation = true}), host_(host) {}

  std::optional<Path> PathFor(const channel::PayloadType&) const override { return std::nullopt; }
  std::shared_ptr<channel::Offer> MakeOffer(PeerId, channel::Payload, bool) override { return {}; }

  channel::OpenedOffer Open(const channel::ReceivedOffer& offer) override {
    if (offer.descriptor.empty()) throw Expired("recalled");
    const char how = offer.descriptor[0];
    if (how == 'u') return {.payload = {Bytes(0).keep}, .fallback_reason = "unmapped"};
    if (how == 'r' || how == 'x') return {.path = Path::kInline};
    if (offer.size > kRoom) throw Corrupt("outside its segment");
    return {
        .payload = Bytes(offer.size), .path = how == 'f' ? Path::kFile : Path::kShm, .here = true};
  }

  void Fetch(const channel::ReceivedOffer& offer, channel::Payload target) override {
    RequireInside(target.front());
    const bool fails = offer.descriptor[0] == 'x';
    host_.FinishFetch(offer.id, fails ? std::optional<Error>(PeerLost("failed")) : std::nullopt);
  }

 private:
  channel::Host& host_;
};

class Victim : private protocol::Host, private channel::Environment {
 public:
  Victim() {
    const auto make = [](channel::Host& host) {
      std::vector<std::unique_ptr<channel::Channel>> all;
      all.push_back(std::make_unique<channel::EmbeddedChannel>());
      all.push_back(std::make_unique<ScriptedChannel>(host));
      all.push_back(
          std::make_unique<channel::ChunkedChannel>(host, [](const Region& from, const Region& to) {
            TF_CHECK(from.size == to.size);
            RequireInside(to);
          }));
      return all;
    };
    channels_.Start(node_.sessions, make, {});
  }

  void Do(WireStep step, std::string_view bytes) {
    Act(step, bytes);
    do {
      for (const auto& job : std::exchange(jobs_, {})) job();
    } while (channels_.Advance() || node_.coordinator.Advance() || !jobs_.empty());
  }

  // Returns whether the peer has been heard, and never refused.
  bool Finish() {
    node_.coordinator.Close();
    TF_CHECK(undecided_ == 0);
    return was_up_ && !refused_;
  }

 private:
  void Act(WireStep step, std::string_view bytes) {
    Session* session = node_.sessions.Find(peer_);
    const bool up = session != nullptr && session->state() == protocol::PeerState::kUp;
    const auto argument = static_cast<std::int64_t>(bytes.size());
    switch (step) {
      case WireStep::kFrame:
      case WireStep::kFrameInTurn:
        return Receive(bytes, step == WireStep::kFrameInTurn);
      case WireStep::kSend:
        if (up) Send(*session, argument % 64);
        return;
      case WireStep::kPut:
        Accepts<InvalidArgument>([&] {
          node_.tickets.Put(NewStaged(argument % 64), {argument % 2 == 0, 1, kTtl},
                            node_.context.now);
        });
        return;
      case WireStep::kGet:
        if (up) last_call_ = node_.ticket_calls.Start(*session, {.key = "k"});
        return;
      case WireStep::kTake:
        node_.receive_queue.Take({});
        if (!node_.ticket_calls.TakeAnswer(last_call_)) node_.ticket_calls.Abandon(last_call_);
        return;
      case WireStep::kCancel:
        return node_.coordinator.Cancel("r");
      case WireStep::kWait:
        node_.context.now += argument * std::chrono::milliseconds(10);
        return;
      default:
        return node_.coordinator.SayBye();
    }
  }

  void Receive(std::string_view bytes, bool in_turn) {
    pb::Frame frame;
    if (!frame.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) return;
    if (frame.has_hello()) {
      protocol::Profile profile;
      if (!Accepts<Error>([&] { profile = protocol::Decode(frame.hello()); })) return;
      peer_ = profile.peer.instance;
      return node_.sessions.Connect(profile);
    }
    if (const Session* session = node_.sessions.Find(peer_); session != nullptr && in_turn) {
      frame.set_epoch(1);
      frame.set_peer_epoch(session->epoch());
      if (frame.has_entry()) frame.mutable_entry()->set_seq(++last_seq_);
      if (frame.has_batch()) {
        frame.mutable_batch()->set_first_seq(last_seq_ + 1);
        last_seq_ += frame.batch().rows_size() / protocol::Batch::kRowWords;
      }
    }
    // A chunk's frame has no status, so that field says how long a second part is.
    const Region chunk = Bytes(std::min(frame.status().sent(), kRoom));
    node_.sessions.Receive(peer_, frame,
                           frame.channel().has_bytes() || frame.has_batch() ? chunk : Region());
  }

  protocol::OutboundMessage Prepare(const protocol::StagedMessage& staged) {
    const Region payload = staged.payload.Part(0, staged.header->layout.end());
    const auto& channels = channels_.own_route().channels;
    channel::Channel& channel =
        payload.size <= channel::kMaxEmbeddedBytes ? *channels.front() : *channels.back();
    return {staged.header, channel.MakeOffer(peer_, {&payload, 1}, false), kTtl};
  }

  void Send(Session& session, std::int64_t rows) {
    protocol::OutboundMessage message = Prepare(NewStaged(rows));
    session.outbox().credit().Take(message.header->Cost());
    ++undecided_;
    message.on_outcome = [this](const std::optional<Error>&) { --undecided_; };
    node_.requests.Send(session, std::move(message));
  }

  void Transmit(PeerId, const pb::Frame& frame, const Region* bytes) override {
    TF_CHECK(frame.ByteSizeLong() <= protocol::kMaxFrameBytes);
    if (bytes != nullptr) RequireInside(*bytes);
  }

  void Transmit(PeerId, const protocol::Batch& batch) override {
    TF_CHECK(!batch.messages.empty() && batch.messages.size() <= protocol::Batch::kMaxMessages);
  }
  void Wake(const protocol::Topic&) override {}
  void WakeReceivers(const protocol::InboundMessage&) override {}

  bool GivesRoomInOrder() const override { return true; }
  base::Time now() const override { return node_.context.now; }
  void FindRoom(RoomRequest request) override {
    TF_CHECK(request.size != 0 && request.size <= protocol::kMaxPayloadBytes);
    jobs_.emplace_back([request = std::move(request)] {
      if (request.size > kRoom) return request.done({}, Exhausted("no room"));
      request.done(Bytes(request.size), std::nullopt);
    });
  }

  void RunInBackground(const std::string&, std::function<void()> work,
                       std::function<void()> then) override {
    jobs_.push_back(std::move(work));
    jobs_.push_back(std::move(then));
  }

  void CountFallback(std::string_view, std::uint64_t) override {}
  bool IsClosing() const override { return false; }

  void Serve(protocol::Grant grant) override {
    TF_CHECK(grant.header->layout.end() <= grant.payload.size);
    Session* session = node_.sessions.Find(grant.reader, grant.epoch);
    if (session == nullptr || session->state() != protocol::PeerState::kUp) {
      return node_.ticket_replies.Deny(grant, PeerLost("lost"));
    }
    node_.ticket_replies.Reply(*session, grant, Prepare({grant.header, grant.payload}));
  }

  void OnPeer(const protocol::Profile& peer, protocol::PeerState state, std::string_view) override {
    if (state == protocol::PeerState::kOpening) channels_.Connect(peer);
    if (state == protocol::PeerState::kGone) channels_.Disconnect(peer.peer.instance);
    was_up_ = was_up_ || state == protocol::PeerState::kUp;
  }

  void OnReceived(const protocol::InboundMessage& message) override {
    const protocol::Layout& layout = message.header->layout;
    const std::uint64_t size = message.payload.size;
    for (std::size_t i = 0; i < layout.size(); ++i) {
      const protocol::Layout::Item item = layout[i];
      TF_CHECK(item.offset <= size && item.nbytes <= size - item.offset);
      TF_CHECK(item.nbytes == ByteSize(item.dtype, item.shape) && layout.Find(item.name) == i);
    }
  }

  void OnLateFailure(const protocol::EntryId&, const Error&) override {}
  void OnMalformed(PeerId, std::string_view) override { refused_ = true; }

  static constexpr Duration kTtl = std::chrono::seconds(1);

  std::vector<std::function<void()>> jobs_;
  PeerId peer_ = 0;
  std::uint64_t last_seq_ = 0;
  std::uint64_t last_call_ = 0;
  int undecided_ = 0;
  bool was_up_ = false;
  bool refused_ = false;
  protocol::Profile self_{.peer = {.name = "victim", .instance = 1},
                          .inbox_max = 2 * kRoom,
                          .paths = protocol::PathSet().With(Path::kShm).With(Path::kInline),
                          .peer_timeout = std::chrono::milliseconds(100)};
  channel::ChannelSet channels_{self_, *this};
  protocol::Node node_{self_, kTtl, *this, channels_, base::Time()};
};

bool RunWire(std::string_view input) {
  Victim victim;
  while (input.size() >= 3) {
    const auto byte = [&](std::size_t at) { return static_cast<std::uint8_t>(input[at]); };
    const auto step = static_cast<WireStep>(byte(0) % static_cast<int>(WireStep::kCount));
    const std::string_view bytes = input.substr(3, byte(1) + 256 * byte(2));
    victim.Do(step, bytes);
    input.remove_prefix(3 + bytes.size());
  }
  return victim.Finish();
}

}  // namespace

Target Wire() { return {"wire", WireSeeds, RunWire}; }

}  // namespace tensorferry::fuzz
