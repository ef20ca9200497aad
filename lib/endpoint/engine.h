#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string>

#include "base/fork.h"
#include "endpoint/channel_environment.h"
#include "endpoint/reporting/report_server.h"
#include "endpoint/send/sending.h"
#include "endpoint/service_access.h"
#include "endpoint/tickets/ticketing.h"
#include "metrics/exporter.h"

namespace tensorferry::internal {

// All that an Endpoint and its Deliveries share. It makes the parts, wires them together, passes
// events between them, and closes them in order. Each family of calls gets only its own context.
class Engine : private protocol::Host, private EventLoop::Driver {
 public:
  Engine(std::string name, const Config& config);
  ~Engine() override;

  // Returns the failure that Endpoint::Close must throw.
  std::optional<Error> Close(std::optional<Duration> timeout);

  const Peer& self() const { return state_.self; }
  const std::string& metrics_address() const { return metrics_address_; }

  // The rest throw Closed in a forked child.
  SendContext& sending() { return Own().sending_; }
  ReceiveContext& receiving() { return Own().receiving_; }
  TicketContext& ticketing() { return Own().ticketing_; }
  ParallelCopier& copier() { return Own().stager_.copier(); }
  const ReportContext& reporting() { return Own().reporting_; }

  // Runs `call`, and counts what it throws in errors_total.
  template <typename Call>
  auto Counted(const Call& call) {
    Own();
    try {
      return call();
    } catch (const Error& error) {
      counters_.Count(error.code());
      throw;
    }
  }

  void Cancel(const std::string& request_id);
  int InboxDescriptor();
  Reachability ReachabilityOf(protocol::PeerId peer);
  void KeepRoomForSends() { Own().duplex_staging_.KeepRoomForSends(); }

 private:
  Engine& Own() {
    if (fork_stamp_.inherited()) RefuseInChild();
    return *this;
  }
  [[noreturn]] void RefuseInChild() const;
  transport::OnPeerMalformed MalformedHandler();
  const channel::Route& StartChannels() TF_NO_THREAD_SAFETY_ANALYSIS;
  std::optional<Error> Stop(base::Time deadline);
  void AwaitLentTargets();
  bool IsAnyPeerOwedNews() TF_LOCKED;
  base::Time NextTick() TF_LOCKED;
  void UpdateInboxEvent() TF_LOCKED;

  void SetTime(base::Time now) override TF_LOCKED { node_.context.now = now; }
  EventLoop::Step Advance() override TF_LOCKED;
  EventLoop::Step Outlook() override TF_LOCKED;
  void EndBursts() override TF_LOCKED { node_.context.bursts.End(); }
  transport::RingTransport::RingList BeginSpin(Duration spin) override TF_LOCKED {
    return rings_.BeginSpin(spin);
  }
  void EndSpin() override TF_LOCKED { rings_.EndSpin(); }

  void Transmit(protocol::PeerId to, const pb::Frame& frame,
                const protocol::Region* bytes) override TF_LOCKED;
  void Transmit(protocol::PeerId to, const protocol::Batch& batch) override TF_LOCKED;
  void Wake(const Topic& topic) override { loop_.waiters().Wake(topic); }
  void WakeReceivers(const protocol::InboundMessage& message) override {
    loop_.waiters().WakeReceivers(message);
  }
  void Serve(protocol::Grant grant) override TF_LOCKED { ServeGrant(ticketing_, std::move(grant)); }
  void OnPeer(const protocol::Profile& profile, protocol::PeerState state,
              std::string_view why) override TF_LOCKED;
  void OnReceived(const protocol::InboundMessage& message) override TF_LOCKED;
  void OnLateFailure(const protocol::EntryId& message, const Error& error) override TF_LOCKED;
  void OnMalformed(protocol::PeerId from, std::string_view why) override TF_LOCKED {
    environment_.OnMalformed(from, why);
  }

  // They are made in this order. What is optional ends at Close.
  base::ForkStamp fork_stamp_;
  const Config config_;
  EventLoop loop_;
  io::TaskQueues task_queues_;
  Counters counters_;
  std::optional<transport::Presence> presence_;
  EndpointState state_{config_, presence_->self()};
  protocol::Profile profile_;
  memory::Staging staging_;
  DuplexStaging duplex_staging_;
  PeerTable peers_ TF_UNDER_LOCK;
  ChannelEnvironment environment_;
  protocol::Node node_ TF_UNDER_LOCK;
  transport::RingTransport rings_ TF_UNDER_LOCK;
  channel::ChannelSet channels_ TF_UNDER_LOCK;
  Stager stager_;
  const ReportContext reporting_;
  std::optional<ReportServer> report_server_;
  std::optional<transport::ZmqTransport> zmq_ TF_UNDER_LOCK;
  const std::array<transport::Transport*, 2> transports_ TF_UNDER_LOCK;  // Best first.
  PeerFinder finder_ TF_UNDER_LOCK;
  Offerer offerer_;
  SendOrder send_order_ TF_UNDER_LOCK;
  Deliveries deliveries_ TF_UNDER_LOCK{task_queues_, loop_.waiters()};
  SendContext sending_;
  ReceiveContext receiving_;
  TicketContext ticketing_;

  io::Fd inbox_event_ TF_UNDER_LOCK;
  bool inbox_event_set_ TF_UNDER_LOCK = false;

  std::string metrics_address_;
  base::Mutex exporter_mutex_;
  std::optional<metrics::Exporter> exporter_ TF_GUARDED_BY(exporter_mutex_);
};

}  // namespace tensorferry::internal
