// Callers name only the fields that they set, and get no warning for the others.

#include <tensorferry/tensorferry.h>

// Each struct twice, so that every field is left out at least once.
void LeaveFieldsOut() {
  using namespace tensorferry;  // NOLINT(google-build-using-namespace)
  const auto use = [](const auto&...) {};
  use(Config{.group = "g"}, Config{.checksum = true});
  use(SendOptions{.request_id = "r1"}, SendOptions{.blocking = false});
  use(RecvOptions{.request_id = "r1"}, RecvOptions{.key = "k"});
  use(PutOptions{.request_id = "r1"}, PutOptions{.readers = 2});
  use(GetOptions{.select = {{.name = "k"}}}, GetOptions{.timeout = Duration(0)});
  use(Selection{.begin = 1}, Slice{.begin = 1}, Slice{.end = 1});
  use(Peer{.name = "decode"}, Peer{.instance = 1});
  use(Strings{.shape = {0}}, Strings{.values = {"a"}});
  use(Device{.ordinal = 0}, Device{.stream = nullptr});
  use(PageList{.indices = {1}}, PageList{.axis = 1});
  use(TensorRef{"hidden", nullptr, kFloat32, {512, 1024}}, TensorRef{.data = nullptr});
  use(TensorOut{.name = "hidden"}, TensorOut{.data = nullptr});
}
