#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/log.h"
#include "channel/shm/shm_channel.h"
#include "endpoint/duplex_staging.h"
#include "endpoint/event_loop.h"
#include "endpoint/peers/peer_table.h"
#include "endpoint/reporting/counters.h"
#include "endpoint/reporting/report_server.h"
#include "endpoint/send/deliveries.h"
#include "endpoint/send/send_order.h"
#include "endpoint/tensors/parallel_copier.h"
#include "io/task_queues.h"
#include "memory/staging.h"
#include "protocol/node.h"
#include "tensorferry/endpoint.h"
#include "transport/presence.h"
#include "transport/zmq/zmq_transport.h"

namespace tensorferry::internal {

// The running parts of an endpoint, wired together. The calls are built on it (sending.h,
// receiving.h, ticketing.h); its side of protocol::Host is in engine_host.cc.
//
// Unless marked otherwise, a member needs a EventLoop::Section.
class Engine : private protocol::Host, private EventLoop::Driver {
 public:
  enum class Phase : std::uint8_t {
    kOpen,
    kFlushing,  // No new calls, but sends that were accepted go on.
    kStopping,
    kClosed,
  };

  // These need no section.
  Engine(std::string name, const Config& config);
  ~Engine() override;
  // Returns the failure that Close must throw.
  std::optional<Error> Close(base::Time deadline);
  const Config& config() const { return config_; }
  const Peer& self() const { return node_.self().peer; }
  protocol::PathSet own_paths() const { return node_.self().paths; }
  EventLoop& reactor() { return reactor_; }
  io::TaskQueues& task_queues() { return task_queues_; }
  memory::Staging& staging() { return staging_; }
  DuplexStaging& duplex_staging() { return duplex_staging_; }
  void KeepRoomForSends() { duplex_staging_.KeepRoomForSends(); }
  // How much meta and tables the tickets may hold, and so may the sends that wait to be staged.
  std::uint64_t descriptor_limit() const { return std::max(config_.heap_max, 32 * kMiB); }
  Phase phase() const { return phase_; }
  // Throws Closed if the endpoint is past `latest`.
  void RequirePhase(Phase latest = Phase::kOpen) const;
  base::Time Deadline(std::optional<Duration> timeout) const;

  protocol::Node& node() { return node_; }
  PeerTable& directory() { return directory_; }
  ParallelCopier& copier() { return copier_; }
  Deliveries& deliveries() { return deliveries_; }
  SendOrder& send_order() { return send_order_; }
  Counters& counters() { return counters_; }
  // These three last until kClosed.
  const io::RunDir& run_dir() const { return presence_->run_dir(); }
  transport::ZmqTransport& switchboard() { return *switchboard_; }
  channel::Handoffs& handoffs() { return *handoffs_; }

  // The session with `peer`, if it can take a message now.
  protocol::Session* Usable(protocol::PeerId peer);

  // Readies a staged parcel for one receiver, lending it `slot` if its route allows. With no slot
  // the bytes ride in the descriptor. The post must then be sent. `started` is for
  // transfer_seconds.
  protocol::Post Address(protocol::PeerId to, protocol::Parcel parcel, const memory::Slot* slot,
                         bool exclusive, base::Time started, protocol::OnOutcome on_outcome);

  // Waits for the sends so far, and returns what Flush must throw.
  std::optional<Error> Flush(EventLoop::Section& section, base::Time deadline);
  int InboxDescriptor();

 private:
  void SetTime(base::Time now) override { node_.SetTime(now); }
  EventLoop::Step Advance() override;
  Rings Attend(bool attends) override;
  void Retire(std::uint64_t segment);
  void Refuse(std::string_view from, std::string_view why);

  void Transmit(protocol::PeerId to, const pb::Frame& frame) override;
  void TransmitChunk(protocol::PeerId to, const pb::Frame& frame, protocol::Payload bytes) override;
  bool HasPassed(protocol::PeerId to, const protocol::Loan& loan) override;
  std::optional<protocol::Payload> FindLent(protocol::PeerId to,
                                            const protocol::Loan& loan) override;
  void Recall(protocol::PeerId to) override;
  protocol::Borrowed Borrow(protocol::PeerId from, const protocol::Loan& loan,
                            std::uint64_t size) override;
  void FindRoom(protocol::LandingId landing, std::uint64_t size,
                const std::string& request_id) override;
  void Copy(protocol::LandingId landing, protocol::Payload from, protocol::Payload to) override;
  void Serve(protocol::Grant grant) override;
  void OnPeer(const protocol::Profile& profile, protocol::PeerState state,
              std::string_view why) override;
  void OnReceived(const protocol::InboundMessage& letter) override;
  void OnLateFailure(const protocol::EntryId& message, const Error& error) override;
  void OnMalformed(const Peer& from, std::string_view why) override;

  // Takes a section, and calls `step` if the message is still being pulled.
  bool WithLanding(protocol::LandingId landing,
                   const std::function<void(protocol::Session&)>& step);
  void LogRoute(const PeerTable::Entry& entry);

  const Config config_;
  std::atomic<Phase> phase_{Phase::kOpen};
  EventLoop reactor_;
  io::TaskQueues task_queues_;
  ParallelCopier copier_{task_queues_, config_.copy_threads};
  Counters counters_;
  PeerTable directory_;
  Deliveries deliveries_{task_queues_};
  SendOrder send_order_{*this};
  base::RateLimit refusal_log_{std::chrono::seconds(1)};

  std::optional<transport::Presence> presence_;
  protocol::Node node_;
  memory::Staging staging_;
  DuplexStaging duplex_staging_;
  std::optional<channel::Handoffs> handoffs_;
  std::optional<transport::ZmqTransport> switchboard_;
  std::optional<ReportServer> window_;

  base::Time attended_until_ = base::Time::min();
  base::Time links_due_ = base::kNever;
  std::uint64_t seen_activity_ = 0;
  io::Fd inbox_event_;
  bool inbox_event_set_ = false;
};

}  // namespace tensorferry::internal
