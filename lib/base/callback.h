#pragma once

#include <functional>
#include <optional>

#include "tensorferry/error.h"

namespace tensorferry::base {

// Runs a user's callback, and logs what it throws.
void RunCallback(const std::function<void(const std::optional<Error>&)>& callback,
                 const std::optional<Error>& failure);

}  // namespace tensorferry::base
