#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "tensorferry/config.h"

namespace tensorferry::diagnostics::bench {

Duration Time(const std::function<void()>& work);

// Several ways to do one job, within this process.
struct Comparison {
  struct Way {
    std::string name;
    std::function<Duration()> run;  // Returns the part of its time that counts.
    Duration median{};
    Duration p99{};
  };

  // The ways take turns, after two rounds of warm-up.
  Comparison& Measure(std::uint64_t rounds);

  std::string job;
  std::uint64_t bytes = 0;
  std::vector<Way> ways;
  std::size_t baselines = 1;  // The first ways, with whose speed each is compared.
};

// A gateway at ten times the load that it admits.
struct Overload {
  std::string call;
  std::uint64_t calls = 0;
  std::uint64_t served = 0;  // The rest were refused.
  std::uint64_t peak = 0;    // Of its memory, above what it has when idle.
  std::uint64_t bound = 0;
};

struct Comparisons {
  std::string subject;  // What they ran on.
  std::vector<Comparison> jobs;
  std::vector<Overload> overloads;

  void PrintTables() const;
  void PrintJson() const;
};

// Each moves `bytes` at a time, and checks the bytes that it moved.
Comparisons CompareDeviceCopies(std::uint64_t bytes, std::uint64_t rounds, const Config& config);
Comparisons CompareGateway(std::uint64_t size, std::uint64_t rounds, const Config& config);
Comparisons CompareLoads(std::uint64_t bytes, std::uint64_t rounds, const Config& config);
Comparisons ComparePages(std::uint64_t bytes, std::uint64_t rounds, const Config& config);
Comparisons ComparePinning(std::uint64_t bytes, std::uint64_t rounds, const Config& config);
Comparisons CompareRdma(std::uint64_t bytes, std::uint64_t rounds, const Config& config);

// `count` pages in no order.
std::vector<std::int64_t> ShuffledPages(std::int64_t count);

}  // namespace tensorferry::diagnostics::bench
