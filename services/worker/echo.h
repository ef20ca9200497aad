#pragma once

#include <memory>

#include "tensorferry/stage.h"

namespace tensorferry::worker {

// The built-in handlers, `echo` and `delay`.
std::unique_ptr<Handler> MakeEcho(Duration delay);

}  // namespace tensorferry::worker
