#pragma once

#include <google/protobuf/arena.h>

#include <array>

#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::protocol {

// A Frame whose parts lie on the stack. On the heap, a descriptor takes a dozen allocations.
class ScratchFrame {
 public:
  pb::Frame& operator*() const { return *frame_; }
  pb::Frame* operator->() const { return frame_; }

 private:
  alignas(8) std::array<char, 2048> block_;
  google::protobuf::Arena arena_{block_.data(), block_.size()};
  pb::Frame* frame_ = pb::Frame::default_instance().New(&arena_);
};

}  // namespace tensorferry::protocol
