#include <chrono>
#include <cstring>

#include "stand_in/ptx.h"

namespace stand_in {
namespace {

using Memory = std::map<std::uintptr_t, Allocation>;

// Remembers the last allocations, since a kernel touches only a few.
class Addresses {
 public:
  explicit Addresses(const Memory& memory) : memory_(memory) {}

  std::byte* Find(std::uintptr_t address, std::size_t size) {
    for (const auto& [begin, allocation] : recent_) {
      if (address >= begin && address - begin + size <= allocation.size) {
        return allocation.bytes + (address - begin);
      }
    }
    std::byte* const bytes = Resolve(memory_, address, size);
    if (bytes != nullptr) recent_.emplace_back(*std::prev(memory_.upper_bound(address)));
    return bytes;
  }

 private:
  const Memory& memory_;
  std::vector<std::pair<std::uintptr_t, Allocation>> recent_;
};

CUresult Access(const Kernel::Instruction& step, std::uint64_t* registers, Addresses& addresses) {
  const std::uint64_t address = registers[step.operands[0]] + registers[step.operands[1]];
  const std::size_t values = step.operands.size() - 2;
  if (address % (values * step.bytes) != 0) return CUDA_ERROR_MISALIGNED_ADDRESS;
  std::byte* bytes = addresses.Find(address, values * step.bytes);
  if (bytes == nullptr) return CUDA_ERROR_ILLEGAL_ADDRESS;
  for (std::size_t i = 0; i < values; ++i, bytes += step.bytes) {
    std::uint64_t& value = registers[step.operands[2 + i]];
    if (step.op == Op::kStore) {
      std::memcpy(bytes, &value, step.bytes);
    } else if (step.bytes == sizeof value) {
      std::memcpy(&value, bytes, sizeof value);
    } else {
      value = 0;
      std::memcpy(&value, bytes, step.bytes);
    }
  }
  return CUDA_SUCCESS;
}

std::uint64_t Compute(const Kernel::Instruction& step, const std::uint64_t* registers) {
  const auto in = [&](std::size_t index) { return registers[step.operands[index]]; };
  switch (step.op) {
    case Op::kAdd:
      return in(1) + in(2);
    case Op::kMultiplyAdd:
      return in(1) * in(2) + in(3);
    case Op::kDivide:
      return in(1) / in(2);
    case Op::kRemainder:
      return in(1) % in(2);
    case Op::kEqual:
      return in(1) == in(2) ? 1 : 0;
    case Op::kUnequal:
      return in(1) != in(2) ? 1 : 0;
    case Op::kAtLeast:
      return in(1) >= in(2) ? 1 : 0;
    case Op::kSelect:
      return in(3) != 0 ? in(1) : in(2);
    case Op::kClock:
      return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
    default:
      return in(1);
  }
}

CUresult RunThread(const Kernel& kernel, std::uint64_t* registers, Addresses& addresses) {
  for (std::size_t next = 0;;) {
    const Kernel::Instruction& step = kernel.code[next++];
    if (registers[step.guard] == 0) continue;
    if (step.op == Op::kReturn) return CUDA_SUCCESS;
    if (step.op == Op::kBranch) {
      next = step.target;
    } else if (step.op == Op::kLoad || step.op == Op::kStore) {
      if (const CUresult result = Access(step, registers, addresses); result != CUDA_SUCCESS) {
        return result;
      }
    } else {
      registers[step.operands[0]] = Compute(step, registers) & (~0ULL >> (64 - 8 * step.bytes));
    }
  }
}

}  // namespace

CUresult Run(const Kernel& kernel, const std::vector<std::uint64_t>& arguments, unsigned blocks,
             unsigned width, const Memory& memory) {
  Addresses addresses(memory);
  std::vector<std::uint64_t> registers = kernel.registers;
  for (std::size_t i = 0; i < arguments.size(); ++i) registers[kernel.parameters[i]] = arguments[i];
  registers[Kernel::kWidth] = width;
  // Backwards, since a GPU promises no order.
  for (std::uint64_t thread = std::uint64_t{blocks} * width; thread-- > 0;) {
    registers[Kernel::kBlock] = thread / width;
    registers[Kernel::kThread] = thread % width;
    const CUresult result = RunThread(kernel, registers.data(), addresses);
    if (result != CUDA_SUCCESS) return result;
  }
  return CUDA_SUCCESS;
}

}  // namespace stand_in
