#pragma once

#include <condition_variable>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "pipeline/spec/spec.h"

namespace tensorferry::gateway {

// A host's numeric addresses. Throws NoSuchHost if it has none, and otherwise ConfigError.
std::vector<std::string> LookUp(const std::string& host);

struct NoSuchHost : ConfigError {
  using ConfigError::ConfigError;
};

// The addresses that the pipeline file lists for each stage. It looks DNS names up regularly, on a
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
  mutable base::Mutex mutex_;
  std::condition_variable stop_;
  bool stopping_ TF_GUARDED_BY(mutex_) = false;
  std::map<std::string, std::vector<std::string>> found_
      TF_GUARDED_BY(mutex_);                        // By the replica's text.
  std::map<std::string, std::string> last_errors_;  // Only the thread uses this.
  std::thread thread_;
};

}  // namespace tensorferry::gateway
