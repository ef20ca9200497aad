#pragma once

#include <array>

#include "metrics/recorder.h"

// The metrics of workers and gateways. docs/metrics.md has its table from here.
namespace tensorferry::metrics {

inline const Family kGatewayRequests{"gateway_requests_total",
                                     Type::kCounter,
                                     {"pipeline", "status"},
                                     "Requests that have ended, by their gRPC status."};
inline const Family kGatewaySeconds{
    "gateway_request_seconds",
    Type::kHistogram,
    {"pipeline"},
    "The time from a call to its last output, for those that succeeded."};
inline const Family kGatewayFirstOutput{"gateway_first_output_seconds",
                                        Type::kHistogram,
                                        {"pipeline"},
                                        "The time from a call to its first output."};
inline const Family kGatewayOutputGap{"gateway_output_gap_seconds",
                                      Type::kHistogram,
                                      {"pipeline"},
                                      "The time between two outputs of a request."};
inline const Family kGatewayStalled{
    "gateway_stalled_calls",
    Type::kGauge,
    {},
    "Calls whose client has taken no output for a second, though there is one."};
inline const Family kGatewayInFlight{
    "gateway_requests_in_flight", Type::kGauge, {}, "Requests admitted and not yet ended."};
inline const Family kGatewayBytes{"gateway_bytes_in_flight",
                                  Type::kGauge,
                                  {},
                                  "Bytes that requests in flight count against max_bytes."};
inline const Family kGatewayReplicas{
    "gateway_ready_replicas", Type::kGauge, {"stage"}, "Replicas that take new requests."};
inline const Family kGatewayRestarts{
    "gateway_replica_restarts_total",
    Type::kCounter,
    {"stage"},
    "Workers that have appeared under the name or address of an earlier one."};
inline const Family kGatewayMismatched{
    "gateway_mismatched_replicas",
    Type::kGauge,
    {"stage"},
    "Replicas whose file gives the stage another handler, options or concurrency."};
inline const Family kGatewayMoves{"gateway_moved_requests_total",
                                  Type::kCounter,
                                  {"stage"},
                                  "Queued requests that were taken from one replica, for another."};
inline const Family kStageRequests{"stage_requests_total",
                                   Type::kCounter,
                                   {"stage", "status"},
                                   "Requests that have ended at this worker."};
inline const Family kStageSeconds{"stage_handler_seconds",
                                  Type::kHistogram,
                                  {"stage"},
                                  "The time that the handler took for a message."};
inline const Family kStageQueueSeconds{"stage_queue_seconds",
                                       Type::kHistogram,
                                       {"stage"},
                                       "The time that a message waited for the handler."};
inline const Family kStageQueued{
    "stage_queued_messages", Type::kGauge, {"stage"}, "Messages that wait for the handler."};
inline const Family kStageActive{
    "stage_active_requests", Type::kGauge, {"stage"}, "Requests that this worker holds."};

inline const Family kStageQueuedRequests{
    "stage_queued_requests", Type::kGauge, {"stage"}, "Requests that wait for a thread."};
inline const Family kStageRunning{
    "stage_running_calls", Type::kGauge, {"stage"}, "Calls of the handler that are under way."};
inline const Family kStagePaused{
    "stage_paused_requests",
    Type::kGauge,
    {"stage"},
    "Requests that have given their thread back until their outputs are read."};
inline const Family kStageStuck{"stage_stuck_calls",
                                Type::kGauge,
                                {"stage"},
                                "Calls that have passed call_timeout, and still run."};
inline const Family kStageLongestCall{"stage_longest_call_seconds",
                                      Type::kGauge,
                                      {"stage"},
                                      "The longest that a running call has gone without emitting."};
inline const Family kResidentBytes{
    "resident_bytes",
    Type::kGauge,
    {},
    "The resident memory of a worker or a gateway, with the segments that it has touched."};

inline const std::array kFamilies = {
    &kGatewayRequests,     &kGatewaySeconds,    &kGatewayFirstOutput, &kGatewayOutputGap,
    &kGatewayInFlight,     &kGatewayBytes,      &kGatewayStalled,     &kGatewayReplicas,
    &kGatewayRestarts,     &kGatewayMismatched, &kGatewayMoves,       &kStageRequests,
    &kStageSeconds,        &kStageQueueSeconds, &kStageQueued,        &kStageActive,
    &kStageQueuedRequests, &kStageRunning,      &kStagePaused,        &kStageStuck,
    &kStageLongestCall,    &kResidentBytes};

}  // namespace tensorferry::metrics
