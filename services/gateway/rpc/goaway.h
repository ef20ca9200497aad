#pragma once

#include <grpcpp/server.h>

namespace tensorferry::gateway {

// Tells clients to make their next calls elsewhere. Shutdown would too, but it also cancels the
// calls that are already on their way.
void SendGoaways(grpc::Server& server);

}  // namespace tensorferry::gateway
