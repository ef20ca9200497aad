#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "formats/contents.h"

namespace tensorferry::diagnostics::bench {

enum class Pattern : std::uint8_t {
  kOneWay,     // From before the send until the receive has returned in the other process.
  kRoundTrip,  // The same there and back.
  kStream,     // One way without a pause, as the time for each message.
  kStep,       // A message for each of many requests, until each has its answer.
  kOverTcp,    // As kOneWay, between what could be two nodes.
  kOverTls,    // The same, with keys.
  kAtTheCap,   // As kOneWay, through spill_dir.
};

struct Workload {
  std::string name;
  Pattern pattern;
  std::size_t tensors;
  std::uint64_t tensor_bytes;
  int batches;  // Of each contender, in a round.
  int batch;    // Messages in a batch.

  std::uint64_t bytes() const { return tensors * tensor_bytes; }
  // What goes the other way.
  Workload Reply() const;
};

std::vector<Workload> Workloads();
// One tensor between nodes, plain and with keys.
std::vector<Workload> TcpWorkloads(std::uint64_t bytes);

// A workload's random data. Each process makes its own, and keeps it in step with the other's.
class Payload {
 public:
  explicit Payload(const Workload& workload);

  const std::vector<TensorRef>& tensors() const { return tensors_; }

  // Changes both ends of every tensor, so that an earlier message's bytes do not verify.
  void Advance();

  bool Matches(const std::vector<formats::Bytes>& received) const;

 private:
  std::vector<TensorRef> tensors_;
  std::uint64_t serial_ = 0;
};

}  // namespace tensorferry::diagnostics::bench
