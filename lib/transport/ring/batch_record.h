#pragma once

#include <string>
#include <string_view>

#include "protocol/batch.h"

// A batch in a ring: a fixed header, the rows and the text. Both ends are on one machine, so it is
// in that machine's byte order.
namespace tensorferry::transport {

// With its size in front.
void AppendBatchRecord(const protocol::Batch& batch, std::string& bytes);

// No protobuf begins with a zero.
inline bool IsBatchRecord(std::string_view record) { return record.starts_with('\0'); }
// False if it is malformed. The messages point into `record`.
bool ReadBatchRecord(std::string_view record, protocol::Batch& batch);

}  // namespace tensorferry::transport
