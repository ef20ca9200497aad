// A real Node, whose peer says anything at all.

#include "fuzz/targets/wire.h"

#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include "base/check.h"
#include "fuzz/targets/target.h"
#include "protocol/codec.h"
#include "protocol/limits.h"
#include "protocol/node.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::fuzz {
namespace {

using protocol::LandingId;
using protocol::Payload;
using protocol::PeerId;
using protocol::Session;

constexpr std::uint64_t kRoom = 3 * protocol::kChunkBytes;

// Every payload lies at the end of one block, so the sanitizer sees any read past it.
Payload Bytes(std::uint64_t size) {
  static const auto kBlock = std::make_shared<std::vector<std::byte>>(kRoom);
  TF_CHECK(size <= kRoom);
  return {kBlock, kBlock->data() + kRoom - size, size};
}

protocol::Parcel NewParcel(std::int64_t rows) {
  auto contents = std::make_shared<protocol::MessageHeader>(
      protocol::MessageHeader{"r", "k", "", protocol::Layout(2)});
  contents->layout.Add("packed", DType{17, 4}, std::array<std::int64_t, 2>{3, 3});
  contents->layout.Add("t", kUInt8, std::array<std::int64_t, 2>{rows, kKiB});
  return {contents, Bytes(contents->layout.end())};
}

class Victim : private protocol::Host {
 public:
  void Do(WireStep step, std::string_view bytes) {
    Act(step, bytes);
    do {
      if (node_.next_tick() <= node_.now()) node_.Tick();
      for (const auto& chore : std::exchange(chores_, {})) chore();
    } while (node_.Drain() || !chores_.empty());
  }

  // Returns whether the peer has been heard, and never refused.
  bool Finish() {
    node_.Close();
    TF_CHECK(undecided_ == 0);
    return was_up_ && !refused_;
  }

 private:
  void Act(WireStep step, std::string_view bytes) {
    Session* session = node_.Find(peer_);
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
          node_.tickets().Put(NewParcel(argument % 64), {argument % 2 == 0, 1, kTtl}, node_.now());
        });
        return;
      case WireStep::kGet:
        if (up) last_call_ = node_.Call(*session, {.key = "k"});
        return;
      case WireStep::kTake:
        node_.Take({});
        if (!node_.TakeAnswer(last_call_)) node_.Abandon(last_call_);
        return;
      case WireStep::kCancel:
        return node_.Cancel("r");
      case WireStep::kWait:
        return node_.SetTime(node_.now() + argument * std::chrono::milliseconds(10));
      default:
        return node_.SayBye();
    }
  }

  void Receive(std::string_view bytes, bool in_turn) {
    pb::Frame frame;
    if (!frame.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) return;
    if (frame.has_hello()) {
      protocol::Profile profile;
      if (!Accepts<Error>([&] { profile = protocol::Decode(frame.hello()); })) return;
      peer_ = profile.peer.instance;
      return node_.Connect(profile);
    }
    if (const Session* session = node_.Find(peer_); session != nullptr && in_turn) {
      frame.set_epoch(1);
      frame.set_peer_epoch(session->epoch());
      if (frame.has_entry()) frame.mutable_entry()->set_seq(++last_seq_);
    }
    // A chunk's frame has no status, so that field is free to say how long its second part is.
    const Payload chunk = Bytes(std::min(frame.status().sent(), kRoom));
    node_.Receive(peer_, frame, frame.has_chunk() ? chunk : Payload());
  }

  void Send(Session& session, std::int64_t rows) {
    protocol::Post post{.parcel = NewParcel(rows), .ttl = kTtl};
    session.credit().Take(post.parcel.contents->Cost());
    ++undecided_;
    post.on_outcome = [this](const std::optional<Error>&) { --undecided_; };
    node_.Send(session, std::move(post));
  }

  void Later(LandingId landing, const std::function<void(Session&)>& step) {
    chores_.emplace_back([this, landing, step] {
      Session* session = node_.Find(landing.peer, landing.epoch);
      if (session != nullptr && session->IsPulling(landing.seq)) step(*session);
    });
  }

  static void RequireInside(const Payload& part) {
    const Payload block = Bytes(kRoom);
    TF_CHECK(part.data >= block.data && part.size <= kRoom &&
             part.data + part.size <= block.data + kRoom);
  }

  void Transmit(PeerId, const pb::Frame& frame) override {
    TF_CHECK(frame.ByteSizeLong() <= protocol::kMaxFrameBytes);
  }
  void TransmitChunk(PeerId, const pb::Frame&, Payload bytes) override { RequireInside(bytes); }
  bool HasPassed(PeerId, const protocol::Loan&) override { return true; }
  std::optional<Payload> FindLent(PeerId, const protocol::Loan&) override { return {}; }
  void Recall(PeerId) override {}

  protocol::Borrowed Borrow(PeerId, const protocol::Loan& loan, std::uint64_t size) override {
    if (loan.id == 0) throw Expired("recalled");
    if (loan.segment == 0) return {{Bytes(0).keep}, Path::kInline};
    if (size > kRoom) throw Corrupt("outside its segment");
    return {Bytes(size), loan.segment % 2 == 1 ? Path::kShm : Path::kFile};
  }

  void FindRoom(LandingId landing, std::uint64_t size, const std::string&) override {
    TF_CHECK(size != 0 && size <= protocol::kMaxPayloadBytes);
    Later(landing, [landing, size](Session& session) {
      if (size > kRoom) return session.OnNoRoom(landing.seq, Exhausted("no room"));
      session.OnRoom(landing.seq, Bytes(size));
    });
  }

  void Copy(LandingId landing, Payload from, Payload to) override {
    TF_CHECK(from.size == to.size);
    RequireInside(to);
    Later(landing,
          [landing, size = to.size](Session& session) { session.OnCopied(landing.seq, size); });
  }

  void Serve(protocol::Grant grant) override {
    TF_CHECK(grant.parcel.contents->layout.end() <= grant.parcel.payload.size);
    Session* session = node_.Find(grant.reader, grant.epoch);
    if (session == nullptr || session->state() != protocol::PeerState::kUp) {
      return node_.Deny(grant, PeerLost("lost"));
    }
    node_.Reply(*session, grant, {.parcel = grant.parcel});
  }

  void OnPeer(const protocol::Profile&, protocol::PeerState state, std::string_view) override {
    was_up_ = was_up_ || state == protocol::PeerState::kUp;
  }

  void OnReceived(const protocol::InboundMessage& letter) override {
    const protocol::Layout& layout = letter.parcel.contents->layout;
    const std::uint64_t size = letter.parcel.payload.size;
    for (std::size_t i = 0; i < layout.size(); ++i) {
      const protocol::Layout::Item item = layout[i];
      TF_CHECK(item.offset <= size && item.nbytes <= size - item.offset);
      TF_CHECK(item.nbytes == ByteSize(item.dtype, item.shape) && layout.Find(item.name) == i);
    }
  }

  void OnLateFailure(const protocol::EntryId&, const Error&) override {}
  void OnMalformed(const Peer&, std::string_view) override { refused_ = true; }

  static constexpr Duration kTtl = std::chrono::seconds(1);

  std::vector<std::function<void()>> chores_;
  PeerId peer_ = 0;
  std::uint64_t last_seq_ = 0;
  std::uint64_t last_call_ = 0;
  int undecided_ = 0;
  bool was_up_ = false;
  bool refused_ = false;
  protocol::Node node_{{.peer = {.name = "victim", .instance = 1},
                        .inbox_max = 2 * kRoom,
                        .paths = protocol::PathSet().With(Path::kShm).With(Path::kInline),
                        .peer_timeout = std::chrono::milliseconds(100)},
                       kTtl,
                       *this,
                       base::Time()};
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
