#include "gateway/routing/discovery.h"

#include <fmt/format.h>
#include <netdb.h>

#include <array>
#include <memory>
#include <set>

#include "base/log.h"
#include "base/text.h"
#include "base/thread.h"
#include "transport/address.h"

namespace tensorferry::gateway {
namespace {

constexpr Duration kLookUpInterval = std::chrono::seconds(2);

bool IsDns(const pipeline::ReplicaSpec& replica) {
  return replica.kind == pipeline::ReplicaSpec::Kind::kDns;
}

}  // namespace

std::vector<std::string> LookUp(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), nullptr, &hints, &first); error != 0) {
    const std::string why =
        fmt::format("cannot look up {}: {}", base::Quote(host), ::gai_strerror(error));
    if (error == EAI_NONAME || error == EAI_NODATA) throw NoSuchHost(why);
    throw ConfigError(why);
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, ::freeaddrinfo);
  std::set<std::string> hosts;
  for (const addrinfo* one = first; one != nullptr; one = one->ai_next) {
    std::array<char, NI_MAXHOST> text{};
    if (::getnameinfo(one->ai_addr, one->ai_addrlen, text.data(), text.size(), nullptr, 0,
                      NI_NUMERICHOST) == 0) {
      hosts.emplace(text.data());
    }
  }
  return {hosts.begin(), hosts.end()};
}

Discovery::Discovery(const pipeline::Spec& spec) : spec_(spec) {
  const auto has_dns = [](const pipeline::StageSpec& stage) {
    return std::ranges::any_of(stage.replicas, IsDns);
  };
  if (std::ranges::any_of(spec.stages, has_dns))
    thread_ = base::StartThread("tf-dns", [this] { Watch(); });
}

Discovery::~Discovery() {
  {
    const base::MutexLock lock(mutex_);
    stopping_ = true;
  }
  stop_.notify_all();
  if (thread_.joinable()) thread_.join();
}

std::multimap<std::string, std::string> Discovery::List() const {
  std::multimap<std::string, std::string> all;
  const base::MutexLock lock(mutex_);
  for (const pipeline::StageSpec& stage : spec_.stages) {
    for (const pipeline::ReplicaSpec& replica : stage.replicas) {
      if (!IsDns(replica)) all.emplace(replica.text, stage.name);
      const auto found = found_.find(replica.text);
      if (found == found_.end()) continue;
      for (const std::string& address : found->second) all.emplace(address, stage.name);
    }
  }
  return all;
}

void Discovery::Watch() {
  const auto pause = [this](Duration time) {
    base::MutexLock lock(mutex_);
    return !stop_.wait_for(lock, time, [this]() TF_REQUIRES(mutex_) { return stopping_; });
  };
  do {
    for (const pipeline::StageSpec& stage : spec_.stages) {
      for (const pipeline::ReplicaSpec& replica : stage.replicas) {
        if (IsDns(replica) && pause({})) Refresh(replica);
      }
    }
  } while (pause(kLookUpInterval));
}

void Discovery::Refresh(const pipeline::ReplicaSpec& replica) {
  std::vector<std::string> addresses;
  try {
    for (const std::string& host : LookUp(replica.host)) {
      addresses.push_back(transport::Address{.host = host, .port = replica.port}.ToString());
    }
    last_errors_.erase(replica.text);
  } catch (const ConfigError& error) {
    if (std::exchange(last_errors_[replica.text], error.what()) != error.what())
      base::Log(LogLevel::kWarning, "{}", error.what());
    // While the resolver is down, keep its last answer.
    if (dynamic_cast<const NoSuchHost*>(&error) == nullptr) return;
  }
  const base::MutexLock lock(mutex_);
  found_[replica.text] = std::move(addresses);
}

}  // namespace tensorferry::gateway
