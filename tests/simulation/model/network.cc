#include "simulation/model/network.h"

#include <string>

#include "simulation/model/process.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::simulation {
namespace {

std::uint64_t Rate(World& world) { return world.Percent(40) ? 0 : world.Below(25); }

std::string Describe(const pb::Frame& frame) {
  const pb::Status& status = frame.status();
  std::string text = fmt::format(
      "epochs {}/{} sent {} received {} acknowledged {}{}", frame.epoch(), frame.peer_epoch(),
      status.sent(), status.received(), status.acknowledged(), status.resend() ? " resend" : "");
  if (frame.has_entry()) {
    text += fmt::format(", entry {} of kind {} {}", frame.entry().seq(),
                        static_cast<int>(frame.entry().body_case()), frame.entry().message().key());
  }
  if (frame.has_batch()) {
    text +=
        fmt::format(", {} entries from {}", frame.batch().rows_size() / protocol::Batch::kRowWords,
                    frame.batch().first_seq());
  }
  if (frame.has_channel()) {
    text += fmt::format(", {} of {}", frame.channel().has_bytes() ? "chunk" : "pull",
                        frame.channel().seq());
  }
  return frame.has_bye() ? text + ", bye" : text;
}

}  // namespace

Network::Network(World& world)
    : world_(world),
      latency_(world.Percent(30) ? 20ms : 1ms),
      drops_(Rate(world)),
      stragglers_(Rate(world)),
      repeats_(Rate(world)) {}

void Network::Add(Process& process) { processes_[process.id()] = &process; }

void Network::Cut(PeerId from, PeerId to, Duration span) {
  world_.Trace("{} is cut off from {} for {}s", from, to, base::Seconds(span));
  links_[{from, to}].cut_until = world_.now() + span;
}

void Network::Send(PeerId from, PeerId to, bool bulk, World::Event arrive) {
  Link& link = links_[{from, to}];
  Process& receiver = Find(to);
  if (!healed_) {
    if (world_.now() < link.cut_until || world_.Percent(drops_)) return;
    const auto much_later = [&] {
      return world_.now() + world_.UpTo(world_.Percent(20) ? 2 * kPeerTimeout : kPeerTimeout / 10);
    };
    if (world_.Percent(repeats_)) receiver.At(much_later(), arrive);
    if (world_.Percent(stragglers_)) return receiver.At(much_later(), std::move(arrive));
  }
  receiver.At((bulk ? link.bulk : link.control).Next(world_, latency_), std::move(arrive));
}

void Network::Connect(Process& a, Process& b) {
  if (a.state() != Process::State::kOpen || b.state() != Process::State::kOpen) return;
  Send(a.id(), b.id(), false, [&] { b.OnHello(a); });
  Send(b.id(), a.id(), false, [&] { a.OnHello(b); });
}

void Network::Carry(PeerId from, PeerId to, const pb::Frame& frame, Region chunk) {
  Send(from, to, frame.channel().has_bytes(),
       [this, from, to, bytes = frame.SerializeAsString(), chunk = std::move(chunk)] {
         pb::Frame arrived;
         world_.Require(arrived.ParseFromString(bytes), "a frame of {} does not parse", from);
         if (world_.tracing()) world_.Trace("{} <- {}: {}", to, from, Describe(arrived));
         Find(to).node().sessions.Receive(from, arrived, chunk);
       });
}

}  // namespace tensorferry::simulation
