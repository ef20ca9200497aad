#include <tensorferry/tensorferry.h>

#include <iostream>
#include <vector>

int main() try {
  // Usually each endpoint is in a process of its own.
  tensorferry::Endpoint prefill("prefill");
  tensorferry::Endpoint decode("decode");

  const std::vector<float> hidden(512UL * 1024, 0.5F);
  prefill.Send("decode", {{"hidden", hidden.data(), tensorferry::kFloat32, {512, 1024}}},
               {.request_id = "r1"});

  const tensorferry::Message message = decode.Recv({.request_id = "r1"});
  const tensorferry::Tensor tensor = message["hidden"];  // Read in place, with no copy.
  std::cout << tensor.nbytes() << " bytes from " << message.sender().name << " by "
            << ToString(message.path()) << ", starting with "
            << *static_cast<const float*>(tensor.data()) << "\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
