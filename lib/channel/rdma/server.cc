#include "channel/rdma/server.h"

#include "base/thread.h"
#include "tensorferry/error.h"

namespace tensorferry::channel::rdma {

ReadServer::ReadServer(const std::shared_ptr<const Domain>& domain)
    : probe_region_(domain, probe_),
      port_(domain),
      address_(port_.address()),
      thread_(base::StartThread("tf-rdma-serve", [this] { Serve(); })) {}

ReadServer::~ReadServer() {
  stopping_ = true;
  port_.Wake();
  thread_.join();
}

void ReadServer::Serve() {
  std::array<std::uintptr_t, 1> none{};
  while (!stopping_) {
    try {
      port_.Await(none, std::chrono::seconds(1));
    } catch (const Error&) {
      // A reader has gone in the middle of a read. It is the reader that reports failures.
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

}  // namespace tensorferry::channel::rdma
