// The conformance cases, with every source and target on a GPU.

#include <utility>

#include "gpu/gpu.h"

namespace tensorferry::testing {
namespace {

class OnGpu final : public Placement {
 public:
  void Prepare() const override { OwnStream(); }  // That loads the driver.

  TensorRef Put(TensorRef view, std::span<const std::byte> storage) const override {
    return OwnStream().Put(std::move(view), storage);
  }

  // It does not wait for the copy: the download follows it on the stream.
  void Read(const Tensor& tensor, std::span<std::byte> out) const override {
    TensorRef target = tensor.Ref();
    const std::shared_ptr<std::byte> memory = OwnStream().Allocate(out.size());
    target.data = memory.get();
    target.owner = nullptr;
    target.device = OwnStream().device();
    const Copy copy = tensor.CopyTo(OutOf(target));
    if (!out.empty()) OwnStream().Download(memory.get(), out);
    copy.Wait(kPatient);
  }

 private:
  static const Stream& OwnStream() {
    thread_local const Stream kStream;
    return kStream;
  }
};

const OnGpu kOnGpu;
INSTANTIATE_TEST_SUITE_P(Gpu, Conformance, ::testing::ValuesIn(Ways(&kOnGpu)), NameOfWay);

}  // namespace
}  // namespace tensorferry::testing
