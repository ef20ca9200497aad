#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "pipeline/spec.h"

namespace tensorferry::gateway {

// A host's numeric addresses. Throws ConfigError, which for a name that has none is NoSuchHost.
std::vector<std::string> LookUp(const std::string& host);

struct NoSuchHost : ConfigError {
  using ConfigError::ConfigError;
};

// Where the replicas of each stage are said to be. It looks DNS names up again and again, on a
// thread of its own, since a resolver can take seconds.
class Discovery {
 public:
  explicit Discovery(const pipeline::Spec& spec);
  ~Discovery();
  Discovery(const Discovery&) = delete;
  Discovery& operator=(const Discovery&) = delete;

  // Each name or address, with its stage.
  std::multimap<std::string, std::string> List() const;

 private:
  void Watch();
  void Refresh(const pipeline::ReplicaSpec& replica);

  const pipeline::Spec& spec_;
  mutable std::mutex mutex_;
  std::condition_variable stop_;
  bool stopping_ = false;
  std::map<std::string, std::vector<std::string>> found_;  // By the replica's text.
  std::map<std::string, std::string> troubles_;
  std::thread thread_;
};

}  // namespace tensorferry::gateway
