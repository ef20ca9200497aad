#pragma once

#include <string>

#include "gateway/admission.h"
#include "gateway/routing/sequences.h"
#include "gateway/rpc/call.h"
#include "gateway/statistics.h"
#include "gateway/thread_pool.h"
#include "gateway/tracer.h"

namespace tensorferry::gateway {

// What the calls of one gateway share.
struct GatewayState {
  GatewayState(pipeline::Spec file, const std::string& name, const Config& config);
  ~GatewayState();
  GatewayState(const GatewayState&) = delete;
  GatewayState& operator=(const GatewayState&) = delete;

  bool IsReady(const pipeline::PipelineSpec& one) const {
    return !is_draining && dispatcher.IsReady(one);
  }
  // Each throws Failure.
  void Authenticate(const std::string& authorization) const;
  const pipeline::PipelineSpec& Find(const std::string& name) const;

  // Checks every time limit.
  void Tick();
  // A function that posts `task` to the call, from another thread. It is safe under any lock.
  std::function<void()> Waker(const std::shared_ptr<Call>& call, std::function<void()> task);

  const pipeline::Spec spec;
  const std::string token;
  pipeline::Service service;
  const std::shared_ptr<Admission> admission;
  Statistics statistics;
  Tracer tracer{spec.gateway};
  Dispatcher dispatcher{spec, service, [this](const pb::Spans& spans) { tracer.Export(spans); }};
  Sequences sequences{dispatcher, spec.gateway};
  std::atomic<bool> is_draining{false};
  std::atomic<std::uint32_t> open_streams{0};  // Of ModelStreamInfer.
  ThreadPool wakers{"tf-wake", 1};
  CallList calls{wakers};
  ThreadPool converters{"tf-json", 2};  // Large JSON takes seconds, so it has threads of its own.
  ThreadPool loaders{"tf-load", 8};     // They parse large messages, find them room and copy them.
};

// Reads the file at `path`, which the gateway's key `key` named. Throws ConfigError.
std::string ReadSecret(std::string_view key, const std::string& path);
// Reads token_file. An empty path gives an empty token.
std::string ReadToken(const std::string& path);

}  // namespace tensorferry::gateway
