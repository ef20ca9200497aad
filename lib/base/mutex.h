#pragma once

#include <mutex>

// Clang checks these marks (-Wthread-safety), so `./dev lint` fails on a use without its lock.
#ifdef __clang__
#define TF_THREAD_ANNOTATION(x) __attribute__((x))
#else
#define TF_THREAD_ANNOTATION(x)
#endif

#define TF_CAPABILITY TF_THREAD_ANNOTATION(capability("mutex"))
#define TF_SCOPED_CAPABILITY TF_THREAD_ANNOTATION(scoped_lockable)
#define TF_GUARDED_BY(x) TF_THREAD_ANNOTATION(guarded_by(x))
#define TF_REQUIRES(...) TF_THREAD_ANNOTATION(requires_capability(__VA_ARGS__))
#define TF_EXCLUDES(...) TF_THREAD_ANNOTATION(locks_excluded(__VA_ARGS__))
#define TF_ACQUIRE(...) TF_THREAD_ANNOTATION(acquire_capability(__VA_ARGS__))
#define TF_RELEASE(...) TF_THREAD_ANNOTATION(release_capability(__VA_ARGS__))
#define TF_ASSERT_HELD(...) TF_THREAD_ANNOTATION(assert_capability(__VA_ARGS__))
#define TF_RETURN_CAPABILITY(x) TF_THREAD_ANNOTATION(lock_returned(x))
#define TF_NO_THREAD_SAFETY_ANALYSIS TF_THREAD_ANNOTATION(no_thread_safety_analysis)

namespace tensorferry::base {

// std::mutex, which libstdc++ does not mark for the analysis.
class TF_CAPABILITY Mutex : public std::mutex {
 public:
  void lock() TF_ACQUIRE() TF_NO_THREAD_SAFETY_ANALYSIS { std::mutex::lock(); }
  void unlock() TF_RELEASE() TF_NO_THREAD_SAFETY_ANALYSIS { std::mutex::unlock(); }
  // Tells the analysis what it cannot see, as in a callback that always runs under the lock.
  void AssertHeld() const TF_ASSERT_HELD() {}
};

// Holds a Mutex for a scope. A std::condition_variable can wait with it.
class TF_SCOPED_CAPABILITY MutexLock : public std::unique_lock<std::mutex> {
 public:
  explicit MutexLock(Mutex& mutex) TF_ACQUIRE(mutex) : std::unique_lock<std::mutex>(mutex) {}
  ~MutexLock() TF_RELEASE() = default;
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;

  void lock() TF_ACQUIRE() { std::unique_lock<std::mutex>::lock(); }
  void unlock() TF_RELEASE() { std::unique_lock<std::mutex>::unlock(); }
};

// Releases a held Mutex for a scope, and takes it again at the end.
class TF_SCOPED_CAPABILITY MutexUnlock {
 public:
  explicit MutexUnlock(Mutex& mutex) TF_RELEASE(mutex) : mutex_(mutex) { mutex_.unlock(); }
  ~MutexUnlock() TF_RELEASE() { mutex_.lock(); }
  MutexUnlock(const MutexUnlock&) = delete;
  MutexUnlock& operator=(const MutexUnlock&) = delete;

 private:
  Mutex& mutex_;
};

}  // namespace tensorferry::base
