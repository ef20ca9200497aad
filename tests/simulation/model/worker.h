#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "simulation/model/process.h"

namespace tensorferry::simulation {

inline const std::array<std::string, 2> kKeys = {"x", "y"};

// The control plane, by which workers learn of each other's tickets.
struct Board {
  struct Ticket {
    PeerId owner = 0;
    std::uint64_t id = 0;
    std::uint64_t tag = 0;
    bool single_reader = false;
    std::set<PeerId> readers;
  };

  bool is_stormy = true;  // Sends may be interrupted.
  std::uint64_t last_tag = 0;
  std::vector<Ticket> tickets;
};

// The application in one process. Each call needs the process to be open and awake, but for
// ReleaseView, Tidy and Crash.
class Worker {
 public:
  Worker(const Setting& setting, Board& board, PeerId id, std::string name, std::uint64_t machine);

  Process& process() { return process_; }

  // Takes credit from those of `to` that have it, and sends after a while. A send that is
  // non-blocking, or that some receiver can take, is accepted, and the others are owed a gap.
  void Send(const std::vector<PeerId>& to, const std::string& request_id, Duration ttl);
  void SendBurst(const std::vector<PeerId>& to, Duration ttl);
  void Receive();
  void ReleaseView();
  void Cancel();
  void Discard();

  void Put(const std::optional<std::string>& key);
  // Gets, renews or drops a ticket, or gets a key of `owner`.
  void Call(PeerId owner);
  void EndCall();

  void Crash();

  // Takes all that has come, and lets go of it.
  void Tidy();
  // The keys that calls are waiting for, with their owners.
  std::set<std::pair<PeerId, std::string>> WantedKeys() const;
  bool is_staging() const { return provisional_sends_ != 0; }
  bool has_calls() const { return !calls_.empty(); }

 private:
  struct View {
    Region payload;
    std::uint64_t tag = 0;
  };
  struct PendingCall {
    PeerId owner = 0;
    protocol::TicketRequest request;
  };

  protocol::Node& node() { return process_.node(); }
  std::shared_ptr<protocol::MessageHeader> NewHeader(const std::string& request_id);
  Region Stage(const protocol::MessageHeader& header);
  void SendProvisionally(PeerId to, std::shared_ptr<protocol::MessageHeader> header, Duration ttl,
                         bool accepted);
  void SendDescriptor(protocol::Session& session, protocol::OutboundMessage message);
  void SendStaged(const std::map<PeerId, std::uint64_t>& epochs,
                  const protocol::StagedMessage& staged, Duration ttl, bool accepted);
  void Fail(PeerId to, const protocol::MessageHeader& header, const Error& error);
  bool Take(const protocol::Filter& filter);
  bool TakeAnswer(std::uint64_t call);
  void CheckAnswer(const PendingCall& call, const protocol::MessageHeader& header);
  void Hold(const protocol::InboundMessage& message);

  World& world_;
  Ledger& ledger_;
  Board& board_;
  Process process_;
  int provisional_sends_ = 0;
  std::vector<View> views_;
  bool is_in_burst_ = false;  // Most of its messages have the same shape.
  std::int64_t last_words_ = 0;
  std::map<std::uint64_t, PendingCall> calls_;
};

}  // namespace tensorferry::simulation
