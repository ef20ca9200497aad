#pragma once

#include <memory>

#include "gateway/http/http_call.h"
#include "gateway/state.h"

namespace tensorferry::gateway {

// The Open Inference Protocol over HTTP. This is the first task of each call.
void ServeHttp(GatewayState& gateway, const std::shared_ptr<HttpCall>& call);

}  // namespace tensorferry::gateway
