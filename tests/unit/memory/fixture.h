#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/mutex.h"
#include "io/run_dir.h"
#include "memory/staging.h"
#include "support/child.h"
#include "support/sandbox.h"
#include "support/scarcity.h"
#include "support/warnings.h"
#include "tensorferry/error.h"

namespace tensorferry::memory {

using testing::Child;
using testing::Eventually;
using testing::Hog;
using testing::InChild;
using testing::LockedBytes;
using testing::Mentions;
using testing::Warnings;
using Slots = std::vector<std::shared_ptr<Slot>>;

// A Staging with what an endpoint would give it.
class Stager {
 public:
  explicit Stager(const Config& config);

  Staging* operator->() { return &staging_; }

  // Reserves, and writes every byte.
  std::shared_ptr<Slot> Put(std::uint64_t bytes, Tiers tiers = {});
  Slots PutMany(int count, std::uint64_t bytes);

  // Reserves with a deadline `wait` from now.
  std::shared_ptr<Slot> Within(Duration wait, std::uint64_t bytes, Tiers tiers = {});

  // Retries without blocking for as long as only growth is missing.
  std::shared_ptr<Slot> Poll(std::uint64_t bytes);

  std::uint64_t Spills(const std::string& reason);
  std::vector<std::uint64_t> retired() const;

 private:
  mutable base::Mutex mutex_;
  std::vector<std::uint64_t> retired_ TF_GUARDED_BY(mutex_);
  io::RunDir run_dir_;
  io::RunDir::Lease lease_;
  Staging staging_;
};

// Whether the slot holds what Put wrote.
bool Intact(const Slot& slot);

// The slot's segment, as a peer would map it.
std::shared_ptr<Segment> AsPeer(const Slot& slot);

// The message of the E that `call` throws.
template <typename E>
std::string Thrown(const std::function<void()>& call) {
  try {
    call();
  } catch (const E& error) {
    return error.what();
  }
  return "nothing was thrown";
}

// A node whose shm_dir and spill_dir are each a tmpfs of 64 MiB.
class SmallNode : public ::testing::Test {
 protected:
  void SetUp() override;

  testing::TempDir shm;
  testing::TempDir spill;
  Config config;
};

}  // namespace tensorferry::memory
