#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "tensorferry/config.h"
#include "tensorferry/copy.h"
#include "tensorferry/export.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

// One run of one endpoint. A restarted peer has the same name and another `instance`.
struct Peer {
  std::string name = {};
  std::string group = {};
  std::string address = {};
  std::uint64_t instance = 0;

  friend bool operator==(const Peer&, const Peer&) = default;
};

// A received message. Its bytes go back to the sender when the last copy of it, and of its
// tensors, is destroyed.
class TENSORFERRY_API Message {
 public:
  const Peer& sender() const;
  const std::string& request_id() const;
  const std::string& key() const;
  const std::string& meta() const;
  Path path() const;
  // In a pipeline: the stage that emitted it, or "$client". Empty for a join of several.
  const std::string& stage() const;

  // The tensors, in the order sent. An unknown name or index throws InvalidArgument.
  std::size_t size() const;
  bool contains(std::string_view name) const;
  Tensor operator[](std::string_view name) const;
  Tensor at(std::size_t index) const;
  std::vector<Tensor> tensors() const;

  // The tensors' bytes. Those that are the same memory count once.
  std::uint64_t nbytes() const;

  // Tensor::CopyTo for each target, from the tensor of its name, with one completion for all.
  Copy CopyTo(const std::vector<TensorOut>& targets, std::optional<Duration> timeout = {}) const;

 private:
  friend struct internal::Access;
  Message() = default;

  std::shared_ptr<const internal::MessageBody> body_;
};

}  // namespace tensorferry
