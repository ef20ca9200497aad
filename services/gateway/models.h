#pragma once

#include <string>

#include "gateway/state.h"
#include "inference/inference.pb.h"

// What the Open Inference Protocol tells of the pipelines, over gRPC and HTTP alike. A name or a
// version that there is not throws Failure.
namespace tensorferry::gateway {

// A pipeline is a model of one version.
inline constexpr const char* kModelVersion = "1";
// Throws unless it is that one, or empty.
void CheckModelVersion(const std::string& version);
// The refusal of a method or a path.
Failure NotOffered(const std::string& what);

bool IsServerReady(const GatewayState& gateway);
// False for a model that there is not.
bool IsModelReady(const GatewayState& gateway, const std::string& name, const std::string& version);
inference::ServerMetadataResponse ServerMetadataOf();
inference::ModelMetadataResponse ModelMetadataOf(const GatewayState& gateway,
                                                 const std::string& name,
                                                 const std::string& version);
inference::ModelConfig ModelConfigOf(const GatewayState& gateway, const std::string& name,
                                     const std::string& version);
// Of every model if the name is empty.
inference::ModelStatisticsResponse ModelStatisticsOf(const GatewayState& gateway,
                                                     const std::string& name,
                                                     const std::string& version);
inference::RepositoryIndexResponse RepositoryIndexOf(const GatewayState& gateway, bool only_ready);

}  // namespace tensorferry::gateway
