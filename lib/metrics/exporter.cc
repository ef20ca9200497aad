#include "metrics/exporter.h"

#include <algorithm>
#include <list>
#include <utility>
#include <vector>

#include "base/fork.h"
#include "base/mutex.h"
#include "metrics/http_server.h"

namespace tensorferry::metrics {
namespace {

// One endpoint's probes. A request may still hold it after its exporter has gone.
struct EndpointProbes {
  base::Mutex mutex;                   // Held while a probe runs.
  Probes probes TF_GUARDED_BY(mutex);  // Empty once the exporter has gone.
};

// One server and the endpoints that it shows.
class SharedServer {
 public:
  explicit SharedServer(const ListenAddress& requested)
      : requested_(requested),
        server_(requested, [this](std::string_view path) { return Answer(path); }) {}

  const ListenAddress& address() const { return server_.address(); }
  bool Serves(const ListenAddress& wanted) const {
    return wanted == requested_ || wanted == address();
  }

  void Add(std::shared_ptr<EndpointProbes> endpoint) {
    const base::MutexLock lock(mutex_);
    endpoints_.push_back(std::move(endpoint));
  }

  // Returns how many remain.
  std::size_t Remove(const std::shared_ptr<EndpointProbes>& endpoint) {
    const base::MutexLock lock(mutex_);
    std::erase(endpoints_, endpoint);
    return endpoints_.size();
  }

 private:
  Response Answer(std::string_view path) {
    if (path == "/metrics") {
      std::string text = RenderAll(CallProbe(&Probes::snapshot));
      for (const std::string& more : CallProbe(&Probes::more)) text += more;
      return {.body = std::move(text), .content_type = "text/plain; version=0.0.4; charset=utf-8"};
    }
    if (path == "/healthz") return HealthResponse(CallProbe(&Probes::healthy), "not healthy\n");
    if (path == "/readyz") return HealthResponse(CallProbe(&Probes::ready), "not ready\n");
    return {.status = 404, .body = "not found; try /metrics, /healthz or /readyz\n"};
  }

  static Response HealthResponse(const std::vector<bool>& answers, const char* otherwise) {
    if (answers.empty() || std::find(answers.begin(), answers.end(), false) != answers.end()) {
      return {.status = 503, .body = otherwise};
    }
    return {.body = "ok\n"};
  }

  template <typename Result>
  std::vector<Result> CallProbe(std::function<Result()> Probes::*probe) {
    base::MutexLock list_lock(mutex_);
    const auto endpoints = endpoints_;
    list_lock.unlock();
    std::vector<Result> results;
    for (const auto& endpoint : endpoints) {
      const base::MutexLock lock(endpoint->mutex);
      if (const auto& call = endpoint->probes.*probe) results.push_back(call());
    }
    return results;
  }

  ListenAddress requested_;
  base::Mutex mutex_;
  std::vector<std::shared_ptr<EndpointProbes>> endpoints_ TF_GUARDED_BY(mutex_);
  HttpServer server_;  // Last, so that its threads end first.
};

// Servers start and stop under this lock, so an address is never found half released.
struct SharedServers {
  base::Mutex mutex;
  std::list<SharedServer> all TF_GUARDED_BY(mutex);
};

}  // namespace

class Exporter::Attachment {
 public:
  Attachment(const ListenAddress& wanted, Probes probes) {
    endpoint_->probes = std::move(probes);
    const base::MutexLock lock(servers_.mutex);
    server_ = std::find_if(servers_.all.begin(), servers_.all.end(),
                           [&](const SharedServer& server) { return server.Serves(wanted); });
    if (server_ == servers_.all.end()) server_ = servers_.all.emplace(server_, wanted);
    address_ = server_->address().ToString();
    server_->Add(endpoint_);
  }

  ~Attachment() {
    {
      const base::MutexLock lock(endpoint_->mutex);
      endpoint_->probes = {};
    }
    const base::MutexLock lock(servers_.mutex);
    if (server_->Remove(endpoint_) == 0) servers_.all.erase(server_);
  }

  Attachment(const Attachment&) = delete;
  Attachment& operator=(const Attachment&) = delete;

  const std::string& address() const { return address_; }

 private:
  SharedServers& servers_ = base::PerProcess<SharedServers>();
  std::list<SharedServer>::iterator server_;
  std::shared_ptr<EndpointProbes> endpoint_ = std::make_shared<EndpointProbes>();
  std::string address_;
};

Exporter::Exporter(const std::string& listen, Probes probes)
    : attachment_(
          base::MakeProcessBound<Attachment>(ListenAddress::Resolve(listen), std::move(probes))) {}

Exporter::~Exporter() = default;

const std::string& Exporter::address() const { return attachment_->address(); }

}  // namespace tensorferry::metrics
