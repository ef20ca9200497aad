// What is sent is what arrives.

#include <algorithm>

#include <numeric>
#include <thread>
#include <vector>

#include "conformance/fixture.h"
#include "support/warnings.h"

namespace tensorferry::testing {
namespace {

std::vector<std::int64_t> ShapeOf(const Tensor& tensor) {
  return {tensor.shape().begin(), tensor.shape().end()};
}

std::vector<std::int32_t> Values(const Tensor& tensor) {
  std::vector<std::int32_t> values(tensor.nbytes() / sizeof(std::int32_t));
  Conformance::GetParam().placement->Read(tensor, std::as_writable_bytes(std::span(values)));
  return values;
}

TEST_P(Conformance, CarriesEverySizeAroundEachThreshold) {
  for (const std::uint64_t edge :
       {std::uint64_t{1}, std::uint64_t{256}, 16 * kKiB, kMiB, 9 * kMiB}) {
    for (const std::uint64_t size : {edge - 1, edge, edge + 1}) {
      Send(size, size);
      const Message message = Recv();
      EXPECT_TRUE(Holds(message["x"], size, size));
      EXPECT_EQ(message.path(), size <= 16 * kKiB ? Path::kInline : path()) << size;
    }
  }
  EXPECT_TRUE(AllSlotsReturn());
}

TEST_P(Conformance, CallersThatShareCopyThreadsEachSendTheirOwnBytes) {
  sender_config.copy_threads = 3;
  const std::string to = receiver().address();
  const auto size_of = [](std::uint64_t seed) { return (seed == 0 ? 25 : 2) * kMiB + seed; };
  std::vector<std::jthread> callers;
  callers.reserve(3);
  for (std::uint64_t caller = 0; caller < 3; ++caller) {
    callers.emplace_back([&, caller, &from = sender()] {
      for (std::uint64_t seed = caller; seed < 6; seed += 3) {
        from.Send(to, {Source(77, seed, "odd"), Source(size_of(seed), seed)},
                  {.request_id = std::to_string(seed)});
      }
    });
  }
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    const Message message = Recv({.request_id = std::to_string(seed)});
    EXPECT_TRUE(Holds(message["odd"], 77, seed));
    EXPECT_TRUE(Holds(message["x"], size_of(seed), seed));
  }
}

TEST_P(Conformance, CarriesAMessageLargerThanASegment) {
  sender_config.arena_segment = receiver_config.arena_segment = 4 * kMiB;
  for (std::uint64_t seed = 0; seed < 3; ++seed) {
    Send(21 * kMiB, seed);
    const Message message = Recv();
    EXPECT_TRUE(Holds(message["x"], 21 * kMiB, seed));
    EXPECT_EQ(message.path(), path());
  }
}

TEST_P(Conformance, CarriesAMessageLargerThanArenaAndHeap) {
  sender_config.arena_max = receiver_config.arena_max = 4 * kMiB;
  sender_config.heap_max = receiver_config.heap_max = 4 * kMiB;
  if (path() == Path::kGpu) sender_config.cuda_arena = 4 * kMiB;
  if (path() == Path::kRdma) sender_config.channels = receiver_config.channels = {"rdma", "tcp"};
  Send(9 * kMiB, 1);
  const Message message = Recv();
  EXPECT_TRUE(Holds(message["x"], 9 * kMiB, 1));
  EXPECT_EQ(message.path(), copies() ? Path::kInline : Path::kFile);
}

TEST_P(Conformance, KeepsNamesTypesShapesAndTheEnvelope) {
  const std::string binary("\0\xff\n\"", 4);
  const float scalar = 2.5;
  TensorRef hidden = Source(2 * 3 * 8192, 1, "hidden");
  hidden.dtype = kBFloat16;
  hidden.shape = {3, 8192};
  TensorRef packed = Source(7, 2, binary);
  packed.dtype = kFloat4E2M1FNx2;
  sender().Send(receiver().address(),
                {hidden,
                 Placed({"scalar", &scalar, kFloat32}, std::as_bytes(std::span(&scalar, 1))),
                 packed,
                 {"", nullptr, kInt64, {4, 0}}},
                {.request_id = "r" + binary, .key = "k" + binary, .meta = "m" + binary});

  const Message message = Recv();
  EXPECT_EQ(message.sender().name, "sender");
  EXPECT_EQ(message.sender().address, sender().address());
  EXPECT_EQ(message.request_id(), "r" + binary);
  EXPECT_EQ(message.key(), "k" + binary);
  EXPECT_EQ(message.meta(), "m" + binary);
  ASSERT_EQ(message.size(), 4);
  EXPECT_EQ(message.at(0).name(), "hidden");
  EXPECT_EQ(message["hidden"].dtype(), kBFloat16);
  EXPECT_EQ(ShapeOf(message["hidden"]), hidden.shape);
  EXPECT_TRUE(Holds(message["hidden"], 2 * 3 * 8192, 1));
  EXPECT_TRUE(message["scalar"].shape().empty());
  EXPECT_EQ(*static_cast<const float*>(message["scalar"].data()), scalar);
  EXPECT_EQ(message[binary].dtype(), kFloat4E2M1FNx2);
  EXPECT_TRUE(Holds(message[binary], 7, 2));
  EXPECT_EQ(ShapeOf(message[""]), (std::vector<std::int64_t>{4, 0}));
  for (const Tensor& tensor : message.tensors())
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(tensor.data()) % 256, 0);
  EXPECT_TRUE(Raises<InvalidArgument>([&] { message["absent"]; }, {"'absent'"}));
}

TEST_P(Conformance, CarriesAMessageWithNoTensors) {
  sender().Send(receiver().address(), {}, {.meta = "end"});
  const Message message = Recv();
  EXPECT_EQ(message.size(), 0);
  EXPECT_EQ(message.meta(), "end");
}

TEST_P(Conformance, CarriesAMessageAtEveryLimit) {
  std::vector<std::int32_t> values(65536);
  std::iota(values.begin(), values.end(), 0);
  std::vector<TensorRef> tensors;
  tensors.reserve(values.size());
  for (const std::int32_t& value : values)
    tensors.push_back({std::to_string(value), &value, kInt32});
  tensors[0].name.assign(1024, 'n');
  tensors[0].shape.assign(32, 1);
  const std::string meta(16 * kMiB, 'm');
  sender().Send(receiver().address(), tensors, {.request_id = tensors[0].name, .meta = meta});

  const Message message = Recv();
  ASSERT_EQ(message.size(), values.size());
  EXPECT_TRUE(message.meta() == meta);
  for (std::size_t i = 0; i < values.size(); ++i) {
    ASSERT_EQ(*static_cast<const std::int32_t*>(message[tensors[i].name].data()), values[i]);
  }
}

TEST_P(Conformance, MakesStridedSourcesDense) {
  constexpr std::int64_t kRows = 96;
  constexpr std::int64_t kColumns = 80;
  std::vector<std::int32_t> grid(kRows * kColumns);
  std::iota(grid.begin(), grid.end(), 0);
  const std::vector<TensorRef> views = {
      {"transposed", grid.data(), kInt32, {kColumns, kRows}, {1, kColumns}},
      {"window", &grid[kColumns + 2], kInt32, {5, 7}, {kColumns, 1}},
      {"reversed", &grid.back(), kInt32, {kRows, kColumns}, {-kColumns, -1}},
      {"broadcast", grid.data(), kInt32, {3, kColumns}, {0, 1}},
      {"column", &grid[3], kInt32, {kRows, 1}, {kColumns, 12345}}};
  std::vector<TensorRef> placed;
  placed.reserve(views.size());
  for (const TensorRef& view : views)
    placed.push_back(Placed(view, std::as_bytes(std::span(grid))));
  sender().Send(receiver().address(), placed);

  const Message message = Recv();
  for (const TensorRef& view : views) {
    std::vector<std::int32_t> expected;
    for (std::int64_t i = 0; i < view.shape[0]; ++i) {
      for (std::int64_t j = 0; j < view.shape[1]; ++j) {
        expected.push_back(
            static_cast<const std::int32_t*>(view.data)[i * view.strides[0] + j * view.strides[1]]);
      }
    }
    EXPECT_EQ(Values(message[view.name]), expected) << view.name;
  }
}

TEST_P(Conformance, LetsTheSourceBeOverwrittenOnceSendReturns) {
  for (const std::uint64_t size : {kKiB, 4 * kMiB}) {
    // Dropping a source overwrites it.
    for (std::uint64_t seed = 0; seed < 4; ++seed) {
      const TensorRef source = Source(size, seed);
      TensorRef unowned = source;
      unowned.owner = nullptr;
      sender().Send(receiver().address(), {unowned});
    }
    for (std::uint64_t seed = 0; seed < 4; ++seed) EXPECT_TRUE(Receives(size, seed));
  }
}

TEST_P(Conformance, SendsABufferOnceWithNoCopy) {
  const Buffer buffer = sender().Empty({512, 1024}, kFloat16);
  FillPattern(buffer.bytes(), 7);
  EXPECT_TRUE(
      Raises<Timeout>([&] { sender().Send("nobody", {buffer.Ref("x")}, {.timeout = 0s}); }));
  sender().Send(receiver().address(), {buffer.Ref("x")});

  const Message message = Recv();
  EXPECT_EQ(message.path(), host_path());
  EXPECT_TRUE(Holds(message["x"], kMiB, 7));
  EXPECT_EQ(sender().stats().at("arena_live_slots"), 1);
  EXPECT_TRUE(Raises<InvalidArgument>(
      [&] { sender().Send(receiver().address(), {buffer.Ref("x")}); }, {"sent already"}));
}

// Of sizes that need padding, and that put a tensor's end inside a piece and inside a chunk.
class SeveralBuffers {
 public:
  static constexpr std::array<std::int64_t, 4> kSizes = {kMiB + 1, 0, 100, 3 * kMiB - 7};

  explicit SeveralBuffers(Endpoint& owner) {
    for (const std::int64_t size : kSizes) buffers_.push_back(owner.Empty({size}, kUInt8));
    // Not in the order of their addresses.
    for (std::size_t i = kSizes.size(); i-- > 0;) {
      FillPattern(buffers_[i].bytes(), i);
      tensors.push_back(buffers_[i].Ref(std::to_string(i)));
    }
  }

  std::vector<TensorRef> tensors;

 private:
  std::vector<Buffer> buffers_;
};

TEST_P(Conformance, SendsSeveralBuffersWithNoCopy) {
  receiver_config.checksum = true;
  std::optional<SeveralBuffers> buffers(std::in_place, sender());
  const double used = sender().stats().at("arena_live_slots");
  sender().Send(receiver().address(), buffers->tensors).Wait();
  EXPECT_EQ(sender().stats().at("arena_live_slots"), used);

  std::optional<Message> message = Recv();
  EXPECT_EQ(message->path(), host_path());
  for (std::size_t i = 0; i < SeveralBuffers::kSizes.size(); ++i)
    EXPECT_TRUE(Holds((*message)[std::to_string(i)], SeveralBuffers::kSizes[i], i));
  // A write through a pointer from before the send shows whether the receiver reads that memory.
  auto* const first = static_cast<std::byte*>(const_cast<void*>(buffers->tensors[0].data));
  *first ^= std::byte{1};
  EXPECT_EQ(message->at(0).bytes()[0] == *first, !copies());

  buffers.reset();
  message.reset();
  EXPECT_TRUE(AllSlotsReturn());
}

TEST_P(Conformance, ServesATicketOfSeveralBuffersWholeAndInPart) {
  const std::string ticket = sender().Put(SeveralBuffers(sender()).tensors, {.readers = {}});
  for (std::size_t i = 0; i < SeveralBuffers::kSizes.size(); ++i) {
    const std::string name = std::to_string(i);
    EXPECT_TRUE(Holds(receiver().Get(ticket)[name], SeveralBuffers::kSizes[i], i));
    EXPECT_TRUE(
        Holds(receiver().Get(ticket, {.select = {{name}}})[name], SeveralBuffers::kSizes[i], i));
  }
  sender().Drop(ticket);
  EXPECT_TRUE(AllSlotsReturn());
}

TEST_P(Conformance, SlicesRowsAndSendsThemOn) {
  std::vector<std::int32_t> grid(64 * 1024);
  std::iota(grid.begin(), grid.end(), 0);
  sender().Send(receiver().address(), {Placed({"grid", grid.data(), kInt32, {64, 1024}},
                                              std::as_bytes(std::span(grid)))});
  const Message message = Recv();
  const Tensor rows = message["grid"].Slice(8, 40).Slice(2, 12);
  EXPECT_TRUE(Raises<InvalidArgument>([&] { rows.Slice(0, 11); }, {"'grid'", "[0, 11)"}));
  receiver().Send(message.sender(), {rows.Ref()});

  const Tensor back = sender().Recv({.timeout = kPatient})["grid"];
  EXPECT_EQ(ShapeOf(back), (std::vector<std::int64_t>{10, 1024}));
  EXPECT_EQ(Values(back), std::vector(&grid[10 * 1024], &grid[20 * 1024]));
}

TEST_P(Conformance, StagesOnceForSeveralReceivers) {
  Endpoint second = NewReceiver("second");
  sender().SendToAll({receiver().address(), second.address()}, {Source(kMiB, 3)}).Wait();
  std::optional<Message> first = Recv();
  const Message other = second.Recv({.timeout = kPatient});
  const bool shared = !copies();
  EXPECT_EQ((*first)["x"].writable(), !shared || path() == Path::kGpu);
  if (shared) {
    EXPECT_EQ(sender().stats().at("arena_live_slots"), 1);
  }
  if ((*first)["x"].writable()) {
    FillPattern((*first)["x"].mutable_bytes(), 4);
  } else {
    EXPECT_TRUE(Raises<InvalidArgument>([&] { other["x"].mutable_bytes(); }));
  }

  // One receiver's release must not free what the other still reads.
  first.reset();
  EXPECT_TRUE(Reaches(sender(), "held_bytes", shared ? kMiB : 0));
  for (std::uint64_t seed = 10; seed < 14; ++seed) {
    Send(kMiB, seed);
    EXPECT_TRUE(Receives(kMiB, seed));
  }
  EXPECT_TRUE(Holds(other["x"], kMiB, 3));
}

TEST_P(Conformance, GivesASoleReceiverAWritableView) {
  Send(kMiB, 1);
  const Tensor tensor = Recv()["x"];
  FillPattern(tensor.mutable_bytes(), 2);
  EXPECT_TRUE(Holds(tensor, kMiB, 2));
}

TEST_P(Conformance, KeepsAViewThroughBothEndpointsClosing) {
  Send(kMiB, 1);
  const Tensor held = Recv()["x"];
  receiver().Close();

  Endpoint successor = NewReceiver("receiver");
  for (std::uint64_t seed = 2; seed < 10; ++seed) {
    sender().Send(successor.address(), {Source(kMiB, seed)});
    EXPECT_TRUE(Holds(successor.Recv({.timeout = kPatient})["x"], kMiB, seed));
  }
  sender().Close();
  EXPECT_TRUE(Holds(held, kMiB, 1));
}

TEST_P(Conformance, DeliversWhatASenderSentBeforeClosing) {
  for (std::uint64_t seed = 0; seed < 8; ++seed) Send(seed * kMiB + 1, seed);
  sender().Close();
  for (std::uint64_t seed = 0; seed < 8; ++seed) EXPECT_TRUE(Receives(seed * kMiB + 1, seed));
}

TEST_P(Conformance, ChecksumsWhenEitherSideAsks) {
  receiver_config.checksum = true;
  for (const std::uint64_t size : {std::uint64_t{0}, kKiB, 3 * kMiB}) {
    Send(size, 1, {.meta = "meta"});
    EXPECT_TRUE(Receives(size, 1));
  }

  // A Buffer is not copied, so a write through a pointer from before the send stands for corruption
  // on the way. Inline, the receiver has its own copy by then.
  const Buffer buffer = sender().Empty({1 << 20}, kUInt8);
  const std::span<std::byte> bytes = buffer.bytes();
  FillPattern(bytes, 2);
  sender().Send(receiver().address(), {buffer.Ref("x")}, {.request_id = "r"}).Wait();
  bytes[12345] ^= std::byte{1};
  if (copies()) {
    EXPECT_TRUE(Receives(kMiB, 2));
  } else {
    EXPECT_TRUE(Raises<Corrupt>([&] { Recv(); }, {"'r'", "'sender'", "checksum"}));
  }
  Send(kMiB, 3);
  EXPECT_TRUE(Receives(kMiB, 3));
}

TEST_P(Conformance, CountsBytesByPath) {
  Send(kMiB, 1).Wait();
  const std::string label = "path=\"" + std::string(ToString(path())) + "\"} 1048576";
  EXPECT_NE(sender().metrics_text().find(label), std::string::npos);
  EXPECT_EQ(sender().stats().at("sent_bytes_total"), kMiB);
  EXPECT_EQ(sender().stats().at("path_fallbacks_total"), host_path() == Path::kShm ? 0 : 1);
  EXPECT_EQ(sender().stats().at("spills_total"), 0);
  EXPECT_EQ(receiver().stats().at("received_bytes_total"), kMiB);
  EXPECT_EQ(receiver().stats().at("inbox_bytes"), kMiB);

  const auto peers = sender().peers();
  ASSERT_EQ(peers.size(), 1);
  EXPECT_EQ(peers[0].peer.name, "receiver");
  EXPECT_TRUE(peers[0].up);
  EXPECT_EQ(peers[0].path, host_path());
  EXPECT_EQ(peers[0].channel, path() == Path::kGpu ? "shm" : GetParam().channel);
  EXPECT_TRUE(Mentions(receiver().metrics_text(),
                       {"channel=\"" + std::string(GetParam().channel) + "\"} 1048576"}));
  EXPECT_EQ(peers[0].reason.empty(), host_path() == Path::kShm);
  EXPECT_EQ(peers[0].held_bytes, copies() ? 0 : kMiB);
}

}  // namespace
}  // namespace tensorferry::testing
