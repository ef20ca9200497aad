#include "worker/echo.h"

namespace tensorferry::worker {
namespace {

class Echo final : public Handler {
 public:
  explicit Echo(Duration delay) : delay_(delay) {}

  void OnMessage(const Message& message, const Request& request) override {
    if (delay_ > Duration::zero() && request.WaitCancelled(delay_)) return;
    std::vector<TensorRef> tensors;
    tensors.reserve(message.size());
    for (const Tensor& tensor : message.tensors()) tensors.push_back(tensor.Ref());
    request.Emit(tensors, message.meta());
  }

 private:
  Duration delay_;
};

}  // namespace

std::unique_ptr<Handler> MakeEcho(Duration delay) { return std::make_unique<Echo>(delay); }

}  // namespace tensorferry::worker
