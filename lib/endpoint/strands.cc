#include "endpoint/strands.h"

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "base/thread.h"

namespace tensorferry::internal {
namespace {

constexpr auto kIdleLife = std::chrono::seconds(2);

}  // namespace

// Shared with the threads: a callback may destroy the endpoint that it runs on.
struct Strands::Shared {
  struct Strand {
    std::deque<std::function<void()>> tasks;
    std::condition_variable wake;
    std::thread thread;
  };

  std::mutex mutex;
  std::condition_variable strand_ended;
  std::map<std::string, Strand> strands;
  std::thread last_ended;  // Each thread that ends joins the one before it.
  bool finishing = false;

  ~Shared() {
    if (last_ended.joinable()) last_ended.detach();
  }
};

Strands::Strands() : shared_(std::make_shared<Shared>()) {}

void Strands::Post(const std::string& key, std::function<void()> task) {
  const std::lock_guard lock(shared_->mutex);
  auto found = shared_->strands.find(key);
  if (found == shared_->strands.end()) {
    std::thread thread =
        base::StartThread("tf-worker", [shared = shared_, key] { Run(*shared, key); });
    found = shared_->strands.try_emplace(key).first;
    found->second.thread = std::move(thread);
  }
  found->second.tasks.push_back(std::move(task));
  found->second.wake.notify_one();
}

void Strands::Run(Shared& shared, const std::string& key) {
  std::unique_lock lock(shared.mutex);
  Shared::Strand& strand = shared.strands.at(key);
  while (true) {
    strand.wake.wait_for(lock, kIdleLife,
                         [&] { return !strand.tasks.empty() || shared.finishing; });
    if (strand.tasks.empty()) break;
    std::function<void()> task = std::move(strand.tasks.front());
    strand.tasks.pop_front();
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
  }
  std::thread before = std::exchange(shared.last_ended, std::move(strand.thread));
  shared.strands.erase(key);
  shared.strand_ended.notify_all();
  lock.unlock();
  if (before.joinable()) before.join();
}

void Strands::Finish() {
  std::unique_lock lock(shared_->mutex);
  shared_->finishing = true;
  bool from_a_task = false;
  for (auto& [key, strand] : shared_->strands) {
    strand.wake.notify_one();
    from_a_task = from_a_task || strand.thread.get_id() == std::this_thread::get_id();
  }
  shared_->strand_ended.wait(lock,
                             [&] { return shared_->strands.size() == (from_a_task ? 1 : 0); });
  std::thread last = std::move(shared_->last_ended);
  lock.unlock();
  if (last.joinable()) last.join();
}

}  // namespace tensorferry::internal
