// UCX's tagged messages, with both sides polling, into a buffer that is reused.

#include <ucp/api/ucp.h>

#include <fstream>

#include "cli/system.h"
#include "diagnostics/bench/contender.h"

namespace tensorferry::diagnostics::bench {
namespace {

void Must(ucs_status_t status) {
  if (status != UCS_OK) throw PeerLost(std::string("UCX: ") + ucs_status_string(status));
}

class ViaUcx final : public Contender {
 public:
  ViaUcx(const Side& side, const Workload& workload)
      : workload_(side.leads ? workload.Reply() : workload), received_(workload_.bytes()) {
    ucp_config_t* config = nullptr;
    Must(ucp_config_read(nullptr, nullptr, &config));
    Must(ucp_config_modify(config, "TLS", workload.pattern == Pattern::kOverTcp ? "tcp" : "sm"));
    const ucp_params_t features{.field_mask = UCP_PARAM_FIELD_FEATURES,
                                .features = UCP_FEATURE_TAG};
    Must(ucp_init(&features, config, &context_));
    ucp_config_release(config);
    const ucp_worker_params_t single{};
    Must(ucp_worker_create(context_, &single, &worker_));

    ucp_address_t* address = nullptr;
    std::size_t size = 0;
    Must(ucp_worker_get_address(worker_, &address, &size));
    const auto file = [&](bool leads) {
      return side.scratch + (leads ? "/ucx-leader" : "/ucx-follower");
    };
    std::ofstream(file(side.leads))
        .write(reinterpret_cast<const char*>(address), static_cast<std::streamsize>(size));
    ucp_worker_release_address(worker_, address);
    side.other.Write("written");
    side.other.Await();
    std::ifstream in(file(!side.leads));
    const std::string theirs(std::istreambuf_iterator<char>(in), {});
    const ucp_ep_params_t to{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                             .address = reinterpret_cast<const ucp_address_t*>(theirs.data())};
    Must(ucp_ep_create(worker_, &to, &endpoint_));
  }
  ~ViaUcx() override {
    ucp_worker_destroy(worker_);
    ucp_cleanup(context_);
  }
  ViaUcx(const ViaUcx&) = delete;
  ViaUcx& operator=(const ViaUcx&) = delete;

  std::optional<base::Time> Send(const Payload& payload) override {
    for (const TensorRef& tensor : payload.tensors())
      requests_.push_back(
          ucp_tag_send_nbx(endpoint_, tensor.data, formats::BytesOf(tensor).size(), 1, &plain_));
    AwaitRequests();
    return std::nullopt;
  }

  void Receive() override {
    for (std::size_t at = 0; at < received_.size(); at += workload_.tensor_bytes) {
      requests_.push_back(ucp_tag_recv_nbx(worker_, received_.data() + at, workload_.tensor_bytes,
                                           1, ~ucp_tag_t{0}, &plain_));
    }
    AwaitRequests();
  }

  void Push() override {
    requests_.push_back(ucp_worker_flush_nbx(worker_, &plain_));
    AwaitRequests();
  }

  std::vector<formats::Bytes> Received() const override {
    std::vector<formats::Bytes> parts;
    for (std::size_t at = 0; at < received_.size(); at += workload_.tensor_bytes)
      parts.emplace_back(received_.data() + at, workload_.tensor_bytes);
    return parts;
  }

 private:
  void AwaitRequests() {
    for (void* request : requests_) {
      if (UCS_PTR_IS_ERR(request)) Must(UCS_PTR_STATUS(request));
      if (request == nullptr) continue;
      while (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_worker_progress(worker_);
      Must(ucp_request_check_status(request));
      ucp_request_free(request);
    }
    requests_.clear();
  }

  const Workload workload_;  // That it receives.
  const ucp_request_param_t plain_{};
  std::vector<std::byte> received_;
  std::vector<void*> requests_;
  ucp_context_h context_ = nullptr;
  ucp_worker_h worker_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
};

const bool kRegistered = [] {
  const auto make = [](const Side& side, const Workload& workload) -> std::unique_ptr<Contender> {
    return std::make_unique<ViaUcx>(side, workload);
  };
  for (const Pattern pattern :
       {Pattern::kOneWay, Pattern::kRoundTrip, Pattern::kStream, Pattern::kStep, Pattern::kOverTcp})
    OptionalContenders().push_back({pattern, {"ucx", make}});
  return true;
}();

}  // namespace
}  // namespace tensorferry::diagnostics::bench
