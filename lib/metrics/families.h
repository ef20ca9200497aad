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
inline const Family kGatewayInFlight{
    "gateway_requests_in_flight", Type::kGauge, {}, "Requests admitted and not yet ended."};
inline const Family kGatewayBytes{"gateway_bytes_in_flight",
                                  Type::kGauge,
                                  {},
                                  "Bytes that requests in flight count against max_bytes."};
inline const Family kGatewayReplicas{
    "gateway_ready_replicas", Type::kGauge, {"stage"}, "Replicas that take new requests."};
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

inline const std::array kFamilies = {
    &kGatewayRequests, &kGatewaySeconds, &kGatewayInFlight,   &kGatewayBytes, &kGatewayReplicas,
    &kStageRequests,   &kStageSeconds,   &kStageQueueSeconds, &kStageQueued,  &kStageActive};

}  // namespace tensorferry::metrics
