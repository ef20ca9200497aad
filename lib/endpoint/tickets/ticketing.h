#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "endpoint/engine.h"

// Endpoint's calls on tickets, apart from the gets of ticket_call.h.
namespace tensorferry::internal {

std::string Put(Engine& engine, TensorList tensors, const PutOptions& options);

void Renew(Engine& engine, std::string_view ticket, std::optional<Duration> ttl,
           std::optional<Duration> timeout);
void Drop(Engine& engine, std::string_view ticket, std::optional<Duration> timeout);

// The owner's side of a get. It needs a section.
void ServeGrant(Engine& engine, protocol::Grant grant);

}  // namespace tensorferry::internal
