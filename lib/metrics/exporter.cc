#include "metrics/exporter.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <utility>
#include <vector>

#include "base/fork.h"
#include "metrics/http_server.h"

namespace tensorferry::metrics {
namespace {

// One endpoint's probes. A request may still hold it after its exporter has gone.
struct Member {
  std::mutex mutex;  // Held while a probe runs.
  Probes probes;     // Empty once the exporter has gone.
};

// One server and the endpoints that it shows.
class Site {
 public:
  explicit Site(const ListenAddress& requested)
      : requested_(requested),
        server_(requested, [this](std::string_view path) { return Answer(path); }) {}

  const ListenAddress& address() const { return server_.address(); }
  bool Serves(const ListenAddress& wanted) const {
    return wanted == requested_ || wanted == address();
  }

  void Add(std::shared_ptr<Member> member) {
    const std::lock_guard lock(mutex_);
    members_.push_back(std::move(member));
  }

  // Returns how many remain.
  std::size_t Remove(const std::shared_ptr<Member>& member) {
    const std::lock_guard lock(mutex_);
    std::erase(members_, member);
    return members_.size();
  }

 private:
  Response Answer(std::string_view path) {
    if (path == "/metrics") {
      std::string text = RenderAll(Ask(&Probes::snapshot));
      for (const std::string& more : Ask(&Probes::more)) text += more;
      return {.body = std::move(text), .content_type = "text/plain; version=0.0.4; charset=utf-8"};
    }
    if (path == "/healthz") return Verdict(Ask(&Probes::healthy), "not healthy\n");
    if (path == "/readyz") return Verdict(Ask(&Probes::ready), "not ready\n");
    return {.status = 404, .body = "not found; try /metrics, /healthz or /readyz\n"};
  }

  static Response Verdict(const std::vector<bool>& answers, const char* otherwise) {
    if (answers.empty() || std::find(answers.begin(), answers.end(), false) != answers.end()) {
      return {.status = 503, .body = otherwise};
    }
    return {.body = "ok\n"};
  }

  template <typename Result>
  std::vector<Result> Ask(std::function<Result()> Probes::*probe) {
    std::unique_lock list_lock(mutex_);
    const auto members = members_;
    list_lock.unlock();
    std::vector<Result> results;
    for (const auto& member : members) {
      const std::lock_guard lock(member->mutex);
      if (const auto& call = member->probes.*probe) results.push_back(call());
    }
    return results;
  }

  ListenAddress requested_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Member>> members_;
  HttpServer server_;  // Last, so that its threads end first.
};

// Servers start and stop under this lock, so an address is never found half released.
struct Sites {
  std::mutex mutex;
  std::list<Site> all;
};

}  // namespace

class Exporter::Membership {
 public:
  Membership(const ListenAddress& wanted, Probes probes) {
    member_->probes = std::move(probes);
    const std::lock_guard lock(sites_.mutex);
    site_ = std::find_if(sites_.all.begin(), sites_.all.end(),
                         [&](const Site& site) { return site.Serves(wanted); });
    if (site_ == sites_.all.end()) site_ = sites_.all.emplace(site_, wanted);
    address_ = site_->address().ToString();
    site_->Add(member_);
  }

  ~Membership() {
    {
      const std::lock_guard lock(member_->mutex);
      member_->probes = {};
    }
    const std::lock_guard lock(sites_.mutex);
    if (site_->Remove(member_) == 0) sites_.all.erase(site_);
  }

  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;

  const std::string& address() const { return address_; }

 private:
  Sites& sites_ = base::PerProcess<Sites>();
  std::list<Site>::iterator site_;
  std::shared_ptr<Member> member_ = std::make_shared<Member>();
  std::string address_;
};

Exporter::Exporter(const std::string& listen, Probes probes)
    : membership_(
          base::MakeProcessBound<Membership>(ListenAddress::Resolve(listen), std::move(probes))) {}

Exporter::~Exporter() = default;

const std::string& Exporter::address() const { return membership_->address(); }

}  // namespace tensorferry::metrics
