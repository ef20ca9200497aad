#include "protocol/session/outbox.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "protocol/limits.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::protocol {

std::uint64_t Outbox::Add(Item item) {
  items_.push_back(std::move(item));
  return last();
}

void Outbox::Rewind(std::uint64_t received) { sent_ = std::clamp(received, settled_, sent_); }

Post* Outbox::Find(std::uint64_t seq) {
  if (seq <= settled_ || seq > last()) return nullptr;
  Item& item = items_[seq - settled_ - 1];
  return item.control || !item.post.on_outcome ? nullptr : &item.post;
}

const pb::Entry* Outbox::FindWithdrawn(std::uint64_t seq) const {
  if (seq <= settled_ || seq > last()) return nullptr;
  const pb::Entry* control = items_[seq - settled_ - 1].control.get();
  return control != nullptr && control->has_withdrawn() ? control : nullptr;
}

void Outbox::Decide(Post& post, const std::optional<Error>& failure) {
  if (const OnOutcome on_outcome = std::exchange(post.on_outcome, nullptr)) on_outcome(failure);
}

void Outbox::Settle(std::uint64_t seq) {
  while (settled_ < seq && !items_.empty()) {
    Item item = std::move(items_.front());
    items_.pop_front();
    sent_ = std::max(sent_, ++settled_);
    item.post.parcel.payload = {};  // So that whoever hears the outcome finds the room free.
    Decide(item.post, std::nullopt);
  }
}

void Outbox::Withdraw(const Peer& peer, std::string_view why) {
  // By index: an outcome's handler may add entries.
  for (std::size_t i = 0; i < items_.size(); ++i) {  // NOLINT(modernize-loop-convert)
    if (items_[i].control) continue;
    Post post = std::exchange(items_[i].post, {});
    const MessageHeader& contents = *post.parcel.contents;
    auto entry = std::make_shared<pb::Entry>();
    pb::Withdrawn& marker = *entry->mutable_withdrawn();
    marker.set_request_id(contents.request_id);
    marker.set_key(contents.key);
    marker.set_cost(contents.Cost());
    marker.set_call(post.call);
    items_[i].control = std::move(entry);
    post.parcel.payload = {};
    Decide(post, PeerLost(fmt::format("{} {}, so {} may or may not have reached it",
                                      base::Quote(peer.name), why, contents.Describe())));
  }
}

bool Credit::Admits(std::uint64_t cost, std::uint64_t limit) const {
  const Amount now = waiting();
  if (now.messages == 0) return true;
  return now.messages < kMaxWaitingMessages && now.bytes <= limit && cost <= limit - now.bytes;
}

bool Credit::Update(Amount freed) {
  if (freed.messages <= freed_.messages || freed.messages > taken_.messages ||
      freed.bytes < freed_.bytes || freed.bytes > taken_.bytes) {
    return false;
  }
  freed_ = freed;
  return true;
}

}  // namespace tensorferry::protocol
