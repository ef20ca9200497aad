#include "base/callback.h"

#include <exception>

#include "base/log.h"

namespace tensorferry::base {

void RunCallback(const std::function<void(const std::optional<Error>&)>& callback,
                 const std::optional<Error>& failure) {
  try {
    callback(failure);
  } catch (const std::exception& error) {
    Log(LogLevel::kError, "a callback threw: {}", error.what());
  } catch (...) {
    Log(LogLevel::kError, "a callback threw what is not a std::exception");
  }
}

}  // namespace tensorferry::base
