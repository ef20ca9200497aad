#include "endpoint/core.h"

#include <fmt/core.h>

#include <utility>

#include "base/text.h"
#include "endpoint/reporting/reporting.h"

namespace tensorferry::internal {

Core::Core(std::string name, const Config& config) : engine_(std::move(name), config) {
  if (config.metrics_listen.empty()) return;
  exporter_.emplace(
      config.metrics_listen,
      metrics::Probes{.snapshot = [this] { return TakeSnapshot(engine_); },
                      .healthy = [this] { return engine_.reactor().IsAlive(); },
                      .ready = [this] { return engine_.phase() == Engine::Phase::kOpen; }});
  metrics_address_ = exporter_->address();
}

Engine& Core::engine() {
  if (!inherited()) return engine_;
  throw Closed(fmt::format(
      "the endpoint {} belongs to the parent of this forked process, which must make its own",
      base::Quote(self().name)));
}

std::optional<Error> Core::Close(std::optional<Duration> timeout) {
  if (inherited()) return std::nullopt;
  auto failure = engine_.Close(engine_.Deadline(timeout));
  const std::lock_guard lock(exporter_mutex_);
  exporter_.reset();
  return failure;
}

}  // namespace tensorferry::internal
