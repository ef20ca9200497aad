#include "channel/registry.h"

#include "channel/shm/shm_channel.h"

// Each channel's folder defines a function `Make<Name>Channel` in this namespace, which may return
// null if the settings turn it off. A line here declares it and calls it.
#define TF_ADD_CHANNEL(make)                                 \
  std::unique_ptr<Channel> make(const Resources& resources); \
  if (auto channel = make(resources)) channels.push_back(std::move(channel));

namespace tensorferry::channel {

std::vector<std::unique_ptr<Channel>> MakeChannels(Resources resources) {
  std::vector<std::unique_ptr<Channel>> channels;
  TF_ADD_CHANNEL(MakeEmbeddedChannel)
  TF_ADD_CHANNEL(MakeShmChannel)
  resources.shm = static_cast<ShmChannel*>(channels.back().get());
  TF_ADD_CHANNEL(MakeGpuChannel)
  TF_ADD_CHANNEL(MakeRdmaChannel)
  TF_ADD_CHANNEL(MakeTcpChannel)
  TF_ADD_CHANNEL(MakeChunkedChannel)
  return channels;
}

}  // namespace tensorferry::channel
