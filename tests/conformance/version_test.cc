// What weights need: tensors that are the same memory, keys that are replaced, and named readers.

#include <algorithm>
#include <thread>
#include <utility>

#include "conformance/fixture.h"

namespace tensorferry::testing {
namespace {

TensorRef Renamed(TensorRef tensor, std::string name) {
  tensor.name = std::move(name);
  return tensor;
}

TEST_P(Conformance, TensorsThatAreTheSameMemoryTravelOnceAndArriveTied) {
  for (const std::uint64_t size : {std::uint64_t{64}, 5 * kMiB}) {
    const TensorRef first = Source(size, 1, "first");
    TensorRef folded = Renamed(first, "folded");
    folded.shape = {2, first.shape[0] / 2};
    sender().Send(receiver().address(),
                  {first, Source(size, 2, "other"), folded, Source(8, 3, "last")});
    const Message message = Recv();
    EXPECT_EQ(message.nbytes(), 2 * size + 8);
    EXPECT_TRUE(Holds(message["first"], size, 1) && Holds(message["folded"], size, 1));
    EXPECT_TRUE(Holds(message["other"], size, 2) && Holds(message["last"], 8, 3));
    EXPECT_EQ(message["folded"].data(), message["first"].data());
    EXPECT_EQ(message["folded"].shape().size(), 2);
  }
}

TEST_P(Conformance, AnySelectionOfTiedTensorsHasItsOwnBytes) {
  const auto size = static_cast<std::int64_t>(kMiB);
  const TensorRef a = Source(size, 1, "a");
  const std::string ticket =
      sender().Put({a, Source(size, 2, "between"), Renamed(a, "b")}, {.readers = std::nullopt});
  const Message some = receiver().Get(ticket, {.select = {{"between"}, {"b"}}});
  EXPECT_TRUE(Holds(some["b"], size, 1) && Holds(some["between"], size, 2));

  const Message parts =
      receiver().Get(ticket, {.select = {{"a", size / 4, size}, {"b", 0, size / 2}}});
  const TensorRef pattern = PatternTensor(size, 1);
  const std::span whole(static_cast<const std::byte*>(pattern.data), size);
  EXPECT_TRUE(std::ranges::equal(parts["a"].bytes(), whole.subspan(size / 4)));
  EXPECT_TRUE(std::ranges::equal(parts["b"].bytes(), whole.first(size / 2)));
}

TEST_P(Conformance, AKeyThatIsReplacedAlwaysHasOneWholeVersion) {
  const auto publish = [&](std::uint64_t version) {
    return sender().Put({Source(kMiB, version, "a"), Source(kKiB, version, "b")},
                        {.key = "latest",
                         .meta = std::to_string(version),
                         .readers = std::nullopt,
                         .replace = true});
  };
  const std::string first = publish(0);
  std::optional<Message> held = receiver().Get(first);
  std::jthread trainer([&] {
    for (std::uint64_t version = 1; version <= 30; ++version) publish(version);
  });
  for (std::uint64_t last = 0; last < 30;) {
    const Message message = receiver().Get(sender().address(), "latest");
    const std::uint64_t version = std::stoull(std::string(message.meta()));
    ASSERT_GE(version, last);
    last = version;
    ASSERT_TRUE(Holds(message["a"], kMiB, version) && Holds(message["b"], kKiB, version));
  }
  EXPECT_THROW(receiver().Get(first), Expired);
  EXPECT_TRUE(Holds((*held)["a"], kMiB, 0));
  held.reset();
  EXPECT_TRUE(Reaches(sender(), "arena_live_slots", 1));
  EXPECT_THROW(sender().Put({}, {.replace = true}), InvalidArgument);
}

TEST_P(Conformance, ANamedReaderThatRestartsTakesNoOthersPlace) {
  const std::string ticket = sender().Put({Source(kMiB, 1)}, {.reader_names = {"r0", "r1"}});
  EXPECT_TRUE(Raises<InvalidArgument>([&] { receiver().Get(ticket); },
                                      {"'receiver' is not among the readers"}));
  for (const char* name : {"r0", "r0", "r0", "r1"})
    EXPECT_TRUE(Holds(NewReceiver(name).Get(ticket)["x"], kMiB, 1));
  EXPECT_TRUE(Reaches(sender(), "tickets", 0));
  EXPECT_TRUE(AllSlotsReturn());
}

}  // namespace
}  // namespace tensorferry::testing
