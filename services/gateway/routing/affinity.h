#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>

namespace tensorferry::gateway {

// The replicas that the requests of one session or sequence go to.
struct Affinity {
  std::uint64_t id = 0;
  // A sequence's state lives in its replicas, so it fails with them. A session goes on elsewhere.
  bool is_sequence = false;
  std::map<std::string, std::uint64_t> replicas;  // By stage.
};

// The sessions that were used last. It is not thread-safe.
class Sessions {
 public:
  std::shared_ptr<Affinity> Use(const std::string& name);

 private:
  std::list<std::shared_ptr<Affinity>> by_use_;  // The latest first.
  std::unordered_map<std::uint64_t, decltype(by_use_)::iterator> by_id_;
};

}  // namespace tensorferry::gateway
