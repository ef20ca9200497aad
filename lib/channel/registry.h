#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "channel/channel.h"
#include "io/poller.h"
#include "memory/staging.h"
#include "transport/presence.h"
#include "transport/ring/ring_transport.h"

namespace tensorferry::channel {

class ShmChannel;

// What a channel is made from. All of it outlives the channel.
struct Resources {
  Host& host;
  const Config& config;
  io::Poller& poller;             // Runs handlers for descriptors, under the endpoint's lock.
  transport::Presence& presence;  // Gives listening sockets in run_dir.
  memory::Staging& staging;
  transport::RingTransport& rings;
  std::function<transport::TcpContact(PeerId)> contact_with;  // It needs the endpoint's lock.
  // For those that rank below it, and lend other memory over its sockets. Not for destructors.
  ShmChannel* shm = nullptr;
};

// Every channel of this build, best first.
std::vector<std::unique_ptr<Channel>> MakeChannels(Resources resources);

}  // namespace tensorferry::channel
