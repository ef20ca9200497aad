// What the two ends of a TCP link read from each other, once the link is open.

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "base/check.h"
#include "channel/embedded/embedded_channel.h"
#include "channel/tcp/offer_table.h"
#include "channel/tcp/pull.h"
#include "fuzz/targets/target.h"

namespace tensorferry::fuzz {
namespace {

using channel::Piece;

// Everything fits in the sockets' buffers, so one thread can play both ends.
constexpr std::size_t kMostInputBytes = 2048;
constexpr std::uint64_t kPayloadBytes = 300;
constexpr protocol::PeerId kPeer = 7;

// A stream whose other end has written `input`, and will write no more.
struct Connection {
  explicit Connection(std::string_view input) {
    std::array<int, 2> ends{};
    TF_CHECK(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0);
    stream.emplace(io::Fd::Open([&] { return ends[0]; }), false);
    other = io::Fd::Open([&] { return ends[1]; });
    input = input.substr(0, kMostInputBytes);
    TF_CHECK(::send(other.get(), input.data(), input.size(), 0) == std::ssize(input));
    ::shutdown(other.get(), SHUT_WR);
  }

  // Ends the stream, and returns all that it has written.
  std::string Output() {
    stream->Shutdown();
    std::string output(kMostInputBytes * kPayloadBytes, '\0');
    output.resize(
        std::max<ssize_t>(::recv(other.get(), output.data(), output.size(), MSG_WAITALL), 0));
    return output;
  }

  std::optional<channel::tcp::Stream> stream;
  io::Fd other;
};

std::string TextOf(const Piece& piece) {
  return {reinterpret_cast<const char*>(&piece), sizeof piece};
}

std::vector<std::string> RequestSeeds() {
  return {TextOf({1, 0, kPayloadBytes}),
          TextOf({1, 10, 5}) + TextOf({2, 0, 1}) + TextOf({9, 0, 1})};
}

// Offer 1 is the peer's. Offer 2 is another's, and none of it may come out.
bool RunRequests(std::string_view input) {
  const channel::EmbeddedChannel any_channel;
  const auto table = std::make_shared<channel::tcp::OfferTable>();
  std::vector<std::shared_ptr<protocol::Offer>> offers;
  for (const protocol::PeerId to : {kPeer, kPeer + 1}) {
    const protocol::Region payload = protocol::Region::OnHeap(kPayloadBytes);
    std::fill_n(payload.data, payload.size, static_cast<std::byte>(to));
    offers.push_back(table->Add(any_channel, to, payload, payload.size));
  }
  Connection connection(input);
  const bool accepted = Accepts<Corrupt>(
      [&] { Accepts<PeerLost>([&] { table->Serve(kPeer, *connection.stream); }); });
  const std::string output = connection.Output();
  for (std::string_view rest = output; !rest.empty();) {
    Piece piece;
    rest.remove_prefix(rest.copy(reinterpret_cast<char*>(&piece), sizeof piece));
    TF_CHECK(rest.substr(0, piece.size) == std::string(piece.size, kPeer));
    rest.remove_prefix(piece.size);
  }
  return accepted;
}

std::vector<std::string> AnswerSeeds() {
  return {TextOf({1, 0, kPayloadBytes}) + std::string(kPayloadBytes, 'x'), TextOf({1, 0, 0})};
}

// A fetch may succeed only with the very answer that it asked for.
bool RunAnswers(std::string_view input) {
  std::vector<std::byte> first(kPayloadBytes);
  // More pieces than the input has answers for, so the pull ends with the input.
  static std::vector<std::byte> second(kMostInputBytes / sizeof(Piece) * Piece::kMaxBytes);
  channel::FetchQueue queue([] {});
  const auto over = [](std::vector<std::byte>& bytes) {
    return channel::Region{.data = bytes.data(), .size = bytes.size()};
  };
  queue.Add({.id = {kPeer, 1, 1}}, 1, over(first).runs());
  queue.Add({.id = {kPeer, 1, 2}, .answers_get = true}, 2, over(second).runs());
  Connection connection(input);
  const bool accepted = Accepts<Corrupt>(
      [&] { Accepts<PeerLost>([&] { channel::tcp::Pull(queue, *connection.stream); }); });
  for (const auto& [id, failure] : queue.TakeFinished()) {
    const std::string_view bytes(reinterpret_cast<const char*>(first.data()), first.size());
    TF_CHECK(failure ||
             (id.seq == 1 && input.starts_with(TextOf({1, 0, kPayloadBytes}).append(bytes))));
  }
  return accepted;
}

}  // namespace

Target TcpRequests() { return {"tcp_requests", RequestSeeds, RunRequests}; }
Target TcpAnswers() { return {"tcp_answers", AnswerSeeds, RunAnswers}; }

}  // namespace tensorferry::fuzz
