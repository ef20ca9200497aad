#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace tensorferry::fuzz {

struct Target {
  std::string_view name;
  // Sound inputs, for the fuzzer to start from.
  std::vector<std::string> (*seeds)();
  // Returns whether the input was accepted. Aborts or throws on finding a fault.
  bool (*run)(std::string_view input);
};

Target Wire();
Target TcpRequests();
Target TcpAnswers();
Target Ticket();
Target Address();
Target Npy();
Target Safetensors();
Target Units();
Target Settings();

inline auto AllTargets() {
  return std::array{Wire(), TcpRequests(), TcpAnswers(), Ticket(),  Address(),
                    Npy(),  Safetensors(), Units(),      Settings()};
}

// Whether `parse` returns. Any exception but a `Refusal` is a fault.
template <typename Refusal, typename Parse>
bool Accepts(const Parse& parse) {
  try {
    parse();
    return true;
  } catch (const Refusal&) {
    return false;
  }
}

}  // namespace tensorferry::fuzz
