#include "endpoint/reporting/report_server.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "base/random.h"
#include "endpoint/reporting/reporting.h"
#include "tensorferry/report/v1/report.pb.h"
#include "transport/address.h"

namespace tensorferry::internal {
namespace {

using report::v1::Report;

// With these, a report fits one packet.
constexpr std::size_t kReportedSlots = 8;
constexpr int kReportedHolders = 8;
constexpr int kReportedPeers = 64;
constexpr int kReportedSegments = 256;
constexpr std::size_t kReportedText = 256;

constexpr std::array kTierWords = {"arena", "spill", "heap"};

struct ProcessId {
  std::uint64_t value = base::RandomId();
};

void AddFigures(const metrics::Snapshot& snapshot, Report& report) {
  std::map<std::string, double> figures = metrics::Flatten(snapshot);
  for (const auto& [path, bytes] : snapshot.sent_bytes_total)
    figures["sent_bytes_total." + path] = static_cast<double>(bytes);
  for (const auto& [path, bytes] : snapshot.received_bytes_total)
    figures["received_bytes_total." + path] = static_cast<double>(bytes);
  for (const auto& [reason, count] : snapshot.path_fallbacks_total) {
    if (count > 0) figures["path_fallbacks_total." + reason] = static_cast<double>(count);
  }
  for (const auto& [name, value] : figures) {
    auto& figure = *report.add_figures();
    figure.set_name(name);
    figure.set_value(value);
  }
}

void AddPeers(std::vector<PeerStatus> peers, Report& report) {
  std::ranges::sort(peers, std::greater(), &PeerStatus::held_bytes);
  for (const PeerStatus& status : peers) {
    if (report.peers_size() == kReportedPeers) break;
    auto& peer = *report.add_peers();
    peer.set_name(status.peer.name.substr(0, kReportedText));
    peer.set_up(status.up);
    peer.set_channel(status.channel);
    peer.set_path(std::string(status.path ? ToString(*status.path) : ""));
    peer.set_reason(status.reason.substr(0, kReportedText));
    peer.set_held_bytes(status.held_bytes);
  }
}

void AddSegments(const memory::Survey& survey, Report& report) {
  for (const auto& [id, map] : survey.segments) {
    if (map.size == 0 || report.segments_size() == kReportedSegments) continue;
    auto& segment = *report.add_segments();
    segment.set_tier(kTierWords.at(static_cast<std::size_t>(map.tier)));
    segment.set_size(map.size);
    const std::uint64_t part = map.size / map.used.size();
    for (const std::uint64_t used : map.used)
      segment.mutable_occupancy()->push_back(static_cast<char>((used * 100 + part - 1) / part));
  }
}

void AddSlots(const ReportContext& context, const memory::Survey& survey,
              const std::vector<PeerStatus>& peers, Report& report) TF_LOCKED {
  const auto name_of = [&](std::uint64_t instance) {
    const auto found =
        std::ranges::find(peers, instance, [](const PeerStatus& one) { return one.peer.instance; });
    return found == peers.end() ? "unknown" : found->peer.name.substr(0, kReportedText);
  };
  for (const memory::Survey::OldSlot& old : survey.oldest) {
    auto& slot = *report.add_oldest_slots();
    slot.set_age_seconds(base::Seconds(old.age));
    slot.set_size(old.size);
    slot.set_tier(kTierWords.at(static_cast<std::size_t>(old.tier)));
    slot.set_kind(std::string(old.use.kind));
    slot.set_request_id(old.use.request_id);
    context.channels.ForEachLoan([&](protocol::PeerId peer, const protocol::Region& lent) {
      if (lent.slot == old.identity && slot.holders_size() < kReportedHolders &&
          std::ranges::count(slot.holders(), name_of(peer)) == 0) {
        slot.add_holders(name_of(peer));
      }
    });
    if (!slot.holders().empty()) continue;
    // One that is not lent is kept until its receiver has fetched it.
    const protocol::Session* session =
        old.use.kind == "sent" ? context.node.sessions.Find(old.use.peer) : nullptr;
    slot.add_holders(session != nullptr && session->outbox().unacknowledged() != 0
                         ? name_of(old.use.peer)
                         : context.state.self.name);
  }
}

void AddStage(const StageActivity& activity, Report& report) {
  auto& stage = *report.mutable_stage();
  stage.set_name(activity.stage);
  stage.set_queued(activity.queued);
  stage.set_running(activity.running);
  stage.set_paused(activity.paused);
  stage.set_stuck(activity.stuck);
  stage.set_longest_call_seconds(base::Seconds(activity.longest_call));
}

std::string MakeReport(const ReportContext& context) {
  Report report;
  report.set_name(context.state.self.name);
  report.set_group(context.state.self.group);
  report.set_address(context.state.self.address);
  report.set_pid(::getpid());
  report.set_process(base::PerProcess<ProcessId>().value);
  AddFigures(TakeSnapshot(context), report);
  const std::vector<PeerStatus> peers = ListPeers(context);
  AddPeers(peers, report);
  {
    const EventLoop::Lock lock(context.loop);
    const memory::Survey survey = context.staging.TakeSurvey(kReportedSlots);
    AddSegments(survey, report);
    AddSlots(context, survey, peers, report);
    if (context.activity) AddStage(*context.activity, report);
  }
  return report.SerializeAsString();
}

}  // namespace

ReportServer::ReportServer(const ReportContext& context, transport::Presence& presence,
                           io::TaskQueues& task_queues)
    : context_(context),
      listener_(presence.ListenAsInstance(transport::kReportSuffix)),
      watch_(context.loop.poller(), listener_.get(), false, [this, &task_queues] {
        if (!due_.exchange(true)) task_queues.Post("report", [this] { AnswerAll(); });
      }) {}

void ReportServer::AnswerAll() {
  due_ = false;
  const auto accept = [&] { return ::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC); };
  while (context_.state.phase < Phase::kStopping) {
    const io::Fd caller = io::Fd::Open(accept);
    if (!caller) return;
    const std::string report = MakeReport(context_);
    ::send(caller.get(), report.data(), report.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  }
}

}  // namespace tensorferry::internal
