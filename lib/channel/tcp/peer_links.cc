#include "channel/tcp/peer_links.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "channel/tcp/pull.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::channel::tcp {
namespace {

constexpr Duration kRepeatInterval = std::chrono::milliseconds(250);
constexpr Duration kIdleLinkLife = std::chrono::seconds(30);
// How long chunks serve before a link is tried again.
constexpr Duration kShortestBlock = std::chrono::seconds(10);
constexpr Duration kLongestBlock = std::chrono::hours(1);
// The pieces of an aborted fetch get this long to arrive, before the link is closed to end them.
constexpr Duration kAbortTime = std::chrono::milliseconds(500);
constexpr int kMaxFruitlessLinks = 2;
constexpr std::size_t kMaxReplacedLinks = 8;
constexpr std::size_t kMaxFailureBytes = 512;

}  // namespace

PeerLinks::PeerLinks(Host& host, const Connector& connector, const OfferTable& offers,
                     const Profile& peer, std::function<void()> wake)
    : host_(host),
      connector_(connector),
      offers_(offers),
      peer_(peer.peer),
      advertisement_(peer.channels.find(kName)->second),
      timeout_(host.self().peer_timeout),
      wake_(std::move(wake)),
      fetches_(wake_) {}

std::optional<Connector::Way> PeerLinks::way() const {
  return connector_.WayTo(peer_.instance, advertisement_);
}

Link::Options PeerLinks::OptionsFor(const Secrets& secrets, std::size_t streams) const {
  return {.secrets = secrets,
          .streams = streams,
          .tls = connector_.tls(),
          .timeout = timeout_,
          .on_change = wake_};
}

void PeerLinks::Send(const pb::TcpSetup& frame) {
  host_.SendFrame(kName, last_offer_, frame.SerializeAsString(), nullptr);
}

void PeerLinks::Dial(Link& link, const Connector::Way& way) {
  dialled_ = way.dial->ToString();
  Connector::Dial(*way.dial, link);
}

std::string PeerLinks::Explain(const std::string& failure) const {
  return dialled_.empty() ? failure : fmt::format("{}: {}", base::Quote(dialled_), failure);
}

void PeerLinks::SetTrouble(std::string& which, const std::string& cause) {
  const bool was_fine = trouble().empty();
  which = cause.empty() ? "" : "the connection to `tcp.listen` fails: " + cause;
  if (was_fine == trouble().empty()) return;
  const std::string both =
      fmt::format("{} and {}", base::Quote(host_.self().peer.name), base::Quote(peer_.name));
  if (!was_fine) return base::Log(LogLevel::kInfo, "{} use the tcp channel again", both);
  base::Log(LogLevel::kWarning, "{} use ZeroMQ's slower chunks, because {}", both, which);
}

Link* PeerLinks::FindLink(const Secrets::Token& greeting) {
  for (Link* link : {incoming_.get(), outgoing_.get()}) {
    if (link != nullptr && link->secrets().greeting == greeting) return link;
  }
  return nullptr;
}

void PeerLinks::OnFrame(const OfferId& offer, const pb::TcpSetup& frame) {
  last_offer_ = offer;
  if (frame.has_secrets()) return OnSecrets(frame);
  if (frame.has_gave_up()) {
    if (frame.attempt() < outgoing_attempt_) return;
    if (outgoing_) outgoing_->Close();
    SetTrouble(outgoing_trouble_, base::Printable(frame.gave_up().substr(0, kMaxFailureBytes)));
    return;
  }
  if (!incoming_ || incoming_is_open_ || frame.attempt() != incoming_attempt_) return;
  if (frame.has_failure()) {
    dialled_.clear();  // Its text names the address, if it was the one to dial.
    return incoming_->Close(base::Printable(frame.failure().substr(0, kMaxFailureBytes)));
  }
  if (const auto ours = way(); ours && ours->dial) return Dial(*incoming_, *ours);
  incoming_->Close("neither has dialled the other");
}

void PeerLinks::Advance() {
  AdvanceIncoming();
  AdvanceOutgoing();
  for (const auto& [offer, size] : fetches_.TakeArrivals()) host_.OnArrival(offer, size);
  for (auto& [offer, failure] : fetches_.TakeFinished()) {
    last_used_ = host_.now();
    host_.FinishFetch(offer, std::move(failure));
  }
}

void PeerLinks::CloseLinks() {
  for (Link* link : {incoming_.get(), outgoing_.get()}) {
    if (link != nullptr) link->Close();
  }
}

void PeerLinks::Leave() {
  has_left_ = true;
  CloseLinks();
  fetches_.FailAll(PeerLost("its sender has gone"));
}

// As the receiver.

bool PeerLinks::CanFetch(const OfferId& offer) {
  last_offer_ = offer;
  if (blocked_until_ && host_.now() >= *blocked_until_ && !incoming_) AskForLink();
  return !blocked_until_;
}

void PeerLinks::Fetch(const ReceivedOffer& offer, Payload target) {
  const std::uint64_t number = OfferTable::NumberOf(offer);
  if (!CanFetch(offer.id)) return host_.FinishFetch(offer.id, PeerLost(incoming_trouble_));
  if (!incoming_) AskForLink();
  fetches_.Add(offer, number, target);  // Last, since a Fetch that throws must not keep the target.
}

void PeerLinks::Abort(const OfferId& offer) {
  fetches_.Abort(offer);
  aborts_due_ = std::min(aborts_due_, host_.now() + kAbortTime);
  host_.TickBy(aborts_due_);
}

void PeerLinks::AskForLink() {
  incoming_streams_ = way().value_or(Connector::Way()).streams;
  Link::Options options = OptionsFor(Secrets::Random(), incoming_streams_);
  options.work = [this](Stream& stream) { Pull(fetches_, stream); };
  options.on_close = [this] { fetches_.SetPaused(true); };
  fetches_.SetPaused(false);
  incoming_ = std::make_unique<Link>(std::move(options));
  incoming_is_open_ = false;
  aborts_due_ = base::kNever;
  // By the clock, so that it also rises from one session with the peer to the next.
  incoming_attempt_ =
      std::max<std::uint64_t>(incoming_attempt_ + 1, host_.now().time_since_epoch().count());
  last_used_ = host_.now();
  Connector::CheckRoomFor(*incoming_);
  SendSecrets();
}

void PeerLinks::SendSecrets() {
  pb::TcpSetup frame;
  frame.set_attempt(incoming_attempt_);
  frame.set_streams(incoming_streams_);
  frame.set_secrets(&incoming_->secrets(), sizeof(Secrets));
  Send(frame);
  repeat_at_ = host_.now() + kRepeatInterval;
  host_.TickBy(repeat_at_);
}

void PeerLinks::AdvanceIncoming() {
  if (!incoming_) return;
  const Link::Status status = incoming_->status();
  if (status.has_ended) return OnIncomingEnded(status);
  if (host_.now() >= aborts_due_) {
    aborts_due_ = base::kNever;
    if (fetches_.HasGivenUp()) return incoming_->Close();
  }
  host_.TickBy(aborts_due_);
  if (!status.has_opened) {
    if (host_.now() >= repeat_at_) SendSecrets();
    return host_.TickBy(repeat_at_);
  }
  if (!std::exchange(incoming_is_open_, true)) {
    blocked_until_.reset();
    SetTrouble(incoming_trouble_, {});
  }
  if (!fetches_.empty()) last_used_ = host_.now();
  if (host_.now() >= last_used_ + kIdleLinkLife) return incoming_->Close();
  host_.TickBy(last_used_ + kIdleLinkLife);
}

void PeerLinks::OnIncomingEnded(const Link::Status& status) {
  incoming_.reset();
  if (has_left_) return;
  const bool brought_bytes = fetches_.TakeProgress();
  if (brought_bytes) last_block_ = Duration::zero();
  // One failure may mean only that the peer has died or was stopped, so a second link is tried.
  fruitless_links_ = brought_bytes || status.failure.empty() ? 0 : fruitless_links_ + 1;
  if (fruitless_links_ < kMaxFruitlessLinks) {
    if (!fetches_.empty()) AskForLink();
    return;
  }
  // A link that opens and then brings nothing holds messages up, so that is tried ever more rarely.
  last_block_ =
      std::clamp(status.has_opened ? 4 * last_block_ : last_block_, kShortestBlock, kLongestBlock);
  blocked_until_ = host_.now() + last_block_;
  pb::TcpSetup frame;
  frame.set_attempt(incoming_attempt_);
  frame.set_gave_up(Explain(status.failure));
  Send(frame);
  SetTrouble(incoming_trouble_, frame.gave_up());
  fetches_.FailAll(PeerLost(incoming_trouble_));
}

// As the sender.

void PeerLinks::OnSecrets(const pb::TcpSetup& frame) {
  const std::optional<Connector::Way> ours = way();
  if (frame.secrets().size() != sizeof(Secrets) || frame.streams() == 0 ||
      frame.streams() > connector_.streams()) {
    return host_.OnMalformed(peer_.instance, "its request for a TCP link is malformed");
  }
  if (frame.attempt() < outgoing_attempt_ || replaced_.size() >= kMaxReplacedLinks) return;
  if (std::exchange(outgoing_attempt_, frame.attempt()) != frame.attempt()) {
    if (outgoing_) replaced_.emplace_back(std::move(outgoing_))->Close();
    Secrets secrets;
    std::memcpy(&secrets, frame.secrets().data(), sizeof secrets);
    Link::Options options = OptionsFor(secrets, frame.streams());
    options.work = [this](Stream& stream) { offers_.Serve(peer_.instance, stream); };
    options.on_close = [this] { offers_.WakeAll(); };
    outgoing_ = std::make_unique<Link>(std::move(options));
    outgoing_is_open_ = false;
    Connector::CheckRoomFor(*outgoing_);
    if (ours && ours->dial) Dial(*outgoing_, *ours);
    AdvanceOutgoing();
  }
  pb::TcpSetup answer;
  answer.set_attempt(outgoing_attempt_);
  if (!outgoing_) {
    answer.set_failure(outgoing_failure_);
  } else if (outgoing_->missing_streams() == frame.streams()) {
    answer.set_ready(true);
  } else {
    return;
  }
  Send(answer);
}

void PeerLinks::AdvanceOutgoing() {
  replaced_.remove_if([](const auto& link) { return link->status().has_ended; });
  if (!outgoing_) return;
  const Link::Status status = outgoing_->status();
  if (status.has_opened && !std::exchange(outgoing_is_open_, true))
    SetTrouble(outgoing_trouble_, {});
  if (!status.has_ended) return;
  outgoing_.reset();
  // Empty if it was not for want of a connection, so that the receiver just asks again.
  outgoing_failure_ = status.has_opened || status.failure.empty() ? "" : Explain(status.failure);
  if (outgoing_failure_.empty() || has_left_) return;
  pb::TcpSetup frame;
  frame.set_attempt(outgoing_attempt_);
  frame.set_failure(outgoing_failure_);
  Send(frame);
}

}  // namespace tensorferry::channel::tcp
