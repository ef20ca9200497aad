#pragma once

#include <cuda.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "stand_in/driver_state.h"

// An interpreter for as much of PTX as the project's kernels use, so that tests run their very
// text.
namespace stand_in {

enum class Op : std::uint8_t {
  kMove,
  kAdd,
  kMultiplyAdd,
  kDivide,
  kRemainder,
  kEqual,
  kUnequal,
  kAtLeast,
  kSelect,
  kLoad,
  kStore,
  kClock,
  kBranch,
  kReturn
};

// Parameters, constants and special registers are all registers, set before a thread starts.
struct Kernel {
  static constexpr int kAlways = 0;
  static constexpr int kBlock = 1;
  static constexpr int kWidth = 2;
  static constexpr int kThread = 3;

  struct Instruction {
    Op op = Op::kReturn;
    int guard = kAlways;
    unsigned bytes = 8;
    std::vector<int> operands;  // Of a load or store: address, offset, then the values.
    std::size_t target = 0;
  };

  std::string name;
  std::vector<int> parameters;  // Each has 64 bits.
  std::vector<std::uint64_t> registers = {1, 0, 0, 0};
  std::vector<Instruction> code;
};

// Refuses whatever it does not know.
Kernel Parse(const std::string& ptx);

CUresult Run(const Kernel& kernel, const std::vector<std::uint64_t>& arguments, unsigned blocks,
             unsigned width, const std::map<std::uintptr_t, Allocation>& memory);

}  // namespace stand_in
