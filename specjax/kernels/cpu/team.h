// Threads that stay awake between kernels: a small model's kernel is over sooner than a thread wakes.
#pragma once
#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

class Team {
 public:
  explicit Team(int size) : shares_(size) {
    for (int member = 1; member < size; member++) std::thread([this, member] { serve(member); }).detach();
  }

  // Calls task(0), ..., task(count - 1). The caller works too, and never waits for a thread to wake.
  template <class Task> void run(int64_t count, const Task& task) {
    run(count, &task, [](const void* erased, int64_t i) { (*static_cast<const Task*>(erased))(i); });
  }

 private:
  // Not inlined, so that it and each task are compiled once.
  __attribute__((noinline)) void run(int64_t count, const void* task, void (*call)(const void*, int64_t)) {
    std::unique_lock<std::mutex> turn(turn_, std::try_to_lock);
    if (count < 2 || !turn) {
      for (int64_t i = 0; i < count; i++) call(task, i);
      return;
    }
    task_ = task, call_ = call;
    const int64_t size = shares_.size();
    for (int64_t member = 0; member < size; member++) {
      shares_[member].next = count * member / size;
      shares_[member].end = count * (member + 1) / size;
    }
    open_ = true;
    job_++;
    if (asleep_) {
      std::lock_guard<std::mutex> lock(bed_);
      alarm_.notify_all();
    }
    work(0);
    open_ = false;
    for (int spins = 1; working_; spins++) relax(spins);
  }

  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };
  static constexpr std::chrono::milliseconds kPatience{2};

  // Yielding now and then lets XLA's threads, and other programs, have the core.
  static void relax(int spins) {
    if (spins % 128 == 0) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  // A member walks its own share in order, so that its reads stream, and then helps the others.
  void work(int member) {
    for (size_t offset = 0; offset < shares_.size(); offset++) {
      Share& share = shares_[(member + offset) % shares_.size()];
      for (int64_t i; share.next < share.end && (i = share.next++) < share.end;) call_(task_, i);
    }
  }

  void serve(int member) {
    for (uint64_t seen = 0;;) {
      auto bedtime = std::chrono::steady_clock::now() + kPatience;
      for (int spins = 1; job_ == seen; spins++) {
        relax(spins);
        if (spins % 128 || std::chrono::steady_clock::now() < bedtime) continue;
        std::unique_lock<std::mutex> lock(bed_);
        asleep_++;
        alarm_.wait(lock, [&] { return job_ != seen; });
        asleep_--;
      }
      seen = job_;
      working_++;
      if (open_) work(member);
      working_--;
    }
  }

  std::vector<Share> shares_;
  const void* task_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  std::atomic<uint64_t> job_{0};
  std::atomic<bool> open_{false};
  std::atomic<int> working_{0}, asleep_{0};
  std::mutex turn_, bed_;
  std::condition_variable alarm_;
};
