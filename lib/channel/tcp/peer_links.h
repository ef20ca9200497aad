#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>

#include "channel/fetch_queue.h"
#include "channel/tcp/connector.h"
#include "channel/tcp/offer_table.h"

namespace tensorferry::channel::tcp {

// The two links with one peer, one for each direction, and the frames that set them up. It is
// always the receiver that asks for a link, when it first has something to fetch.
class PeerLinks {
 public:
  // `wake` must lead to Advance. It is called from any thread.
  PeerLinks(Host& host, const Connector& connector, const OfferTable& offers, const Profile& peer,
            std::function<void()> wake);

  // Unset if the two do not talk over TCP.
  std::optional<Connector::Way> way() const;
  // Why no link could be made, or empty.
  const std::string& trouble() const {
    return incoming_trouble_.empty() ? outgoing_trouble_ : incoming_trouble_;
  }
  // False while the peer's payloads must take another channel. It then tries again now and then.
  bool CanFetch(const OfferId& offer);

  void Fetch(const ReceivedOffer& offer, Payload target);
  void Abort(const OfferId& offer);
  void OnFrame(const OfferId& offer, const pb::TcpSetup& frame);
  Link* FindLink(const Secrets::Token& greeting);

  // Reports finished fetches, replaces links that have ended, and does what is due.
  void Advance();
  void CloseLinks();
  // After this, it only finishes its fetches.
  void Leave();
  bool is_bare() const { return !incoming_ && !outgoing_ && replaced_.empty(); }

 private:
  void AskForLink();
  void SendSecrets();
  void AdvanceIncoming();
  void OnIncomingEnded(const Link::Status& status);
  void OnSecrets(const pb::TcpSetup& frame);
  void AdvanceOutgoing();
  Link::Options OptionsFor(const Secrets& secrets, std::size_t streams) const;
  void Dial(Link& link, const Connector::Way& way);
  std::string Explain(const std::string& failure) const;
  void SetTrouble(std::string& which, const std::string& cause);
  void Send(const pb::TcpSetup& frame);

  Host& host_;
  const Connector& connector_;
  const OfferTable& offers_;
  const Peer peer_;
  const std::string advertisement_;
  const Duration timeout_;
  const std::function<void()> wake_;
  OfferId last_offer_;   // A frame must name one.
  std::string dialled_;  // The address, if we have dialled.
  bool has_left_ = false;

  FetchQueue fetches_;
  std::unique_ptr<Link> incoming_;
  bool incoming_is_open_ = false;
  std::size_t incoming_streams_ = 0;
  int fruitless_links_ = 0;  // In a row, that ended before they had brought a byte.
  base::Time repeat_at_;     // Of the secrets.
  base::Time last_used_;
  base::Time aborts_due_ = base::kNever;
  std::optional<base::Time> blocked_until_;
  Duration last_block_{0};  // How long that was for. 0 once a link has brought bytes.
  std::string incoming_trouble_;
  std::uint64_t incoming_attempt_ = 0;

  std::unique_ptr<Link> outgoing_;
  bool outgoing_is_open_ = false;
  std::uint64_t outgoing_attempt_ = 0;
  std::string outgoing_failure_;
  std::string outgoing_trouble_;
  std::list<std::unique_ptr<Link>> replaced_;  // Until their threads have ended.
};

}  // namespace tensorferry::channel::tcp
