// Malformed input is counted and refused, and the next good message works.

#include <sys/mman.h>
#include <unistd.h>

#include <random>

#include "faults/fake_peer.h"
#include "faults/fixture.h"
#include "protocol/limits.h"

namespace tensorferry::testing {
namespace {

constexpr std::uint64_t kSize = 1000;
constexpr std::uint64_t kHuge = std::uint64_t{1} << 62U;

class BadInput : public Faults {
 protected:
  // Expects `misbehave` to be counted, and then a good message to arrive.
  void ExpectCounted(const char* what, const std::function<void()>& misbehave) {
    SCOPED_TRACE(what);
    const double before = Refusals();
    misbehave();
    EXPECT_TRUE(Eventually([&] { return Refusals() > before; }));
    ExpectGoodMessage();
  }

  // The same for a descriptor, which also leaves a gap and gets a rejection.
  void ExpectRefused(const char* complaint,
                     const std::function<void(pb::MessageDescriptor&)>& spoil) {
    ExpectCounted(complaint, [&] {
      pb::MessageDescriptor descriptor = FakePeer::GoodDescriptor(kSize, 0);
      spoil(descriptor);
      fake.Send(descriptor);
      const pb::Frame answer =
          fake.Await([](const pb::Frame& frame) { return frame.entry().has_rejection(); });
      EXPECT_EQ(answer.entry().rejection().failure().code(), static_cast<int>(ErrorCode::kCorrupt));
      EXPECT_TRUE(Raises<Corrupt>([&] { worker.Receive(); }, {"'fake'", complaint}));
    });
  }

  void ExpectGoodMessage() {
    fake.Send(FakePeer::GoodDescriptor(kSize, ++seed_));
    worker.Receive({.size = kSize, .first = seed_});
  }

  double Refusals() { return worker.Stat("errors_total", "corrupt"); }

  // Has the worker send 2 MiB and then 1 MiB, and returns the frame of the second.
  pb::Frame LendTwice() {
    worker.Send("fake", {.size = 2 * kMiB});  // So that the second follows no template.
    worker.Send("fake", {.first = 1});
    return fake.Await([](const pb::Frame& frame) { return frame.entry().message().key() == "1"; });
  }

  BadInput() { fake.Dial(worker.address()); }

  Worker worker{"worker", Listening()};
  FakePeer fake{receiving};

 private:
  const Config& Listening() {
    receiving.listen = kAnyPort;
    receiving.inbox_max = 4 * kMiB;
    receiving.peer_timeout = kLongPeerTimeout;  // The fake sends no pings.
    return receiving;
  }

  std::uint64_t seed_ = 0;
};

// Makes it one tensor of this many bytes, to be pulled.
void Claim(pb::MessageDescriptor& descriptor, std::uint64_t size) {
  descriptor.set_channel("chunked");
  descriptor.clear_offer();
  descriptor.mutable_tensors()->set_extents(0, static_cast<std::int64_t>(size));
  descriptor.set_size(size);
  descriptor.set_cost(size);
}

void Lend(pb::MessageDescriptor& descriptor, std::uint64_t id, std::uint64_t segment,
          std::uint64_t offset) {
  pb::Loan loan;
  loan.set_id(id);
  loan.set_segment(segment);
  loan.set_offset(offset);
  descriptor.set_channel("shm");
  descriptor.set_offer(loan.SerializeAsString());
}

template <typename Body>
Body Parsed(const std::string& bytes) {
  Body body;
  EXPECT_TRUE(body.ParseFromString(bytes));
  return body;
}

TEST_F(BadInput, FramesWithTheWrongPartsOrNoMeaning) {
  fake.Greet();
  const std::string status = fake.NewFrame().SerializeAsString();
  pb::Frame chunk = fake.NewFrame();
  chunk.mutable_channel()->set_channel("chunked");
  chunk.mutable_channel()->set_seq(1);
  chunk.mutable_channel()->set_has_bytes(true);
  pb::Frame unknown = fake.NewFrame();
  unknown.mutable_channel()->set_channel("pigeon");
  pb::Frame boast = fake.NewFrame();
  boast.mutable_status()->set_acknowledged(kHuge);
  pb::Entry request;
  request.mutable_ticket_request()->set_verb(static_cast<pb::TicketRequest::Verb>(77));

  ExpectCounted("an empty frame", [&] { fake.SendParts({""}); });
  ExpectCounted("a delimiter first", [&] { fake.SendParts({"", status}); });
  ExpectCounted("a part too many", [&] { fake.SendParts({status, "more"}); });
  ExpectCounted("a thousand parts", [&] { fake.SendParts(std::vector(1000, status)); });
  ExpectCounted("a chunk without bytes", [&] { fake.Send(chunk); });
  ExpectCounted("a chunk with two", [&] { fake.SendParts({chunk.SerializeAsString(), "a", "b"}); });
  ExpectCounted("a frame of no channel", [&] { fake.Send(unknown); });
  ExpectCounted("an entry of no kind", [&] { fake.Send(pb::Entry()); });
  ExpectCounted("an unknown verb", [&] { fake.Send(request); });
  ExpectCounted("an acknowledgement of nothing", [&] { fake.Send(boast); });
}

TEST_F(BadInput, BatchesWhoseRowsDoNotFitTheirTextOrTheirTemplate) {
  fake.Greet();
  pb::MessageDescriptor first = FakePeer::GoodDescriptor(kSize, 50);
  first.set_template_number(3);
  fake.Send(first);
  worker.Receive({.size = kSize, .first = 50});
  const auto batch = [&](std::uint64_t seq, const std::vector<std::uint32_t>& rows) {
    pb::Frame frame = fake.NewFrame();
    frame.mutable_batch()->set_first_seq(seq);
    frame.mutable_batch()->mutable_rows()->Assign(rows.begin(), rows.end());
    return frame.SerializeAsString();
  };
  const std::vector<std::uint32_t> row = {3, 0, 2, 0, kSize, 0, 0};
  const std::string text = "51" + FakePeer::GoodDescriptor(kSize, 51).offer();

  // None of these is the next entry, of a template that the worker has.
  fake.SendParts({batch(1, row), text});
  fake.SendParts({batch(3, row), text});
  fake.SendParts({batch(2, {3 + 16, 0, 2, 0, kSize, 0, 0}), text});
  fake.SendParts({batch(2, {3, 0, 2, 0, kSize - 1, 0, 0}), text.substr(0, text.size() - 1)});
  fake.SendParts({batch(3, row), text});
  fake.Skip(2);
  EXPECT_TRUE(Raises<Corrupt>([&] { worker.Receive(); }, {"'fake'", "wrong size"}));
  worker.Receive({.size = kSize, .first = 51});

  ExpectCounted("no text", [&] { fake.SendParts({batch(4, row)}); });
  ExpectCounted("too little text", [&] { fake.SendParts({batch(4, row), "51"}); });
  ExpectCounted("too much text", [&] { fake.SendParts({batch(4, row), text + "!"}); });
  ExpectCounted("part of a row", [&] { fake.SendParts({batch(4, {3, 0, 2}), "51"}); });
  ExpectCounted("sizes that wrap", [&] {
    fake.SendParts({batch(4, {3, UINT32_MAX, 3, 0, 0, 0, 0}), "51"});
  });
  ExpectCounted("too many rows", [&] {
    fake.SendParts({batch(4, std::vector<std::uint32_t>(row.size() * 257)), ""});
  });
}

TEST_F(BadInput, AProtobufCutAtEveryLengthAndNoise) {
  fake.Greet();
  pb::Frame frame = fake.NewFrame();
  const std::size_t header = frame.ByteSizeLong();
  frame.mutable_entry()->set_seq(1);
  *frame.mutable_entry()->mutable_message() = FakePeer::GoodDescriptor(100, 99);
  const std::string whole = frame.SerializeAsString();
  for (std::size_t size = header + 1; size < whole.size(); ++size)
    fake.SendParts({whole.substr(0, size)});
  ExpectGoodMessage();
  EXPECT_EQ(Refusals(), whole.size() - header - 1);

  ExpectCounted("noise", [&] {
    std::mt19937 random(1);
    for (int size = 16; size < 500; ++size) {
      std::string noise(size, '\0');
      for (char& c : noise) c = static_cast<char>(random());
      fake.SendParts({noise});
    }
  });
}

TEST_F(BadInput, DescriptorsThatContradictThemselves) {
  fake.Greet();
  ExpectRefused("overflow", [](pb::MessageDescriptor& descriptor) {
    descriptor.mutable_tensors()->set_ranks("\3");
    for (int i = 0; i < 2; ++i) descriptor.mutable_tensors()->add_extents(kHuge);
  });
  ExpectRefused("extent -1", [](pb::MessageDescriptor& descriptor) {
    descriptor.mutable_tensors()->set_extents(0, -1);
  });
  ExpectRefused("bits", [](pb::MessageDescriptor& descriptor) {
    descriptor.mutable_tensors()->set_dtypes(0, 1);
  });
  ExpectRefused("limit", [](pb::MessageDescriptor& descriptor) {
    descriptor.mutable_tensors()->set_offsets(0, -kSize);
  });
  ExpectRefused("size", [](pb::MessageDescriptor& descriptor) {
    descriptor.mutable_tensors()->set_offsets(0, 256);
  });
  ExpectRefused("too short", [](pb::MessageDescriptor& descriptor) {
    descriptor.mutable_tensors()->set_ranks("\2");
  });
  ExpectRefused("too long", [](pb::MessageDescriptor& descriptor) {
    descriptor.mutable_tensors()->add_extents(1);
  });
  ExpectRefused("differ", [](pb::MessageDescriptor& descriptor) {
    descriptor.mutable_tensors()->add_offsets(0);
  });
  ExpectRefused("too short", [](pb::MessageDescriptor& descriptor) {
    descriptor.mutable_tensors()->mutable_names()->set_sizes(0, UINT32_MAX);
  });
  ExpectRefused("embedded",
                [](pb::MessageDescriptor& descriptor) { descriptor.mutable_offer()->pop_back(); });
  ExpectRefused("'pigeon'",
                [](pb::MessageDescriptor& descriptor) { descriptor.set_channel("pigeon"); });
  ExpectRefused("credit", [](pb::MessageDescriptor& descriptor) { descriptor.set_cost(1); });
  ExpectRefused("credit",
                [](pb::MessageDescriptor& descriptor) { descriptor.set_cost(UINT64_MAX); });
}

TEST_F(BadInput, DescriptorsPastALimitAllocateNothing) {
  fake.Greet();
  ExpectRefused("limit of 64 GiB",
                [](pb::MessageDescriptor& descriptor) { Claim(descriptor, 64 * kGiB + 1); });
  ExpectRefused("limit is 1024", [](pb::MessageDescriptor& descriptor) {
    descriptor.set_request_id(std::string(1025, 'r'));
  });
  ExpectRefused("meta", [](pb::MessageDescriptor& descriptor) {
    descriptor.mutable_meta()->resize(16 * kMiB + 1);
  });
  ExpectRefused("limit is 32", [](pb::MessageDescriptor& descriptor) {
    descriptor.mutable_tensors()->set_ranks(std::string(1, 33));
    descriptor.mutable_tensors()->mutable_extents()->Resize(33, 1);
  });
  ExpectRefused("limit is 65536", [](pb::MessageDescriptor& descriptor) {
    descriptor.mutable_tensors()->mutable_dtypes()->Resize(65537, 0);
  });

  // Within the limits of a message, but not within this sender's credit.
  pb::MessageDescriptor first = FakePeer::GoodDescriptor(kSize, 1000);
  first.set_cost(8 * kMiB);  // Too much for a reserve.
  fake.Send(first);
  pb::MessageDescriptor greedy = FakePeer::GoodDescriptor(kSize, 0);
  Claim(greedy, 2 * kGiB);
  fake.Send(greedy);
  fake.Await([](const pb::Frame& frame) { return frame.entry().has_rejection(); });
  worker.Receive({.size = kSize, .first = 1000});
  EXPECT_TRUE(Raises<Corrupt>([&] { worker.Receive(); }, {"inbox.max"}));
  EXPECT_EQ(MappedSegments(worker), 0U);
  EXPECT_EQ(worker.Stat("heap_bytes"), 0);
}

TEST_F(BadInput, AnOversizeFrameEndsItsConnectionUnread) {
  fake.Greet();
  const std::uint64_t peak = StatusBytes(worker, "VmHWM:");
  fake.SendParts({std::string(protocol::kMaxFrameBytes + 1, '\0')});
  fake.Send(fake.NewFrame());
  fake.Await([](const pb::Frame& frame) { return frame.has_hello_required(); });
  EXPECT_LT(StatusBytes(worker, "VmHWM:"), peak + 32 * kMiB);
  fake.SendHello(FakePeer::GoodHello());
  ExpectGoodMessage();
}

TEST_F(BadInput, LoansOutsideTheirSegments) {
  fake.Greet();
  ExpectRefused("no handoff socket",
                [](pb::MessageDescriptor& descriptor) { Lend(descriptor, 1, 1, 0); });
  const io::Fd file = io::Fd::Open([] { return ::memfd_create("segment", 0); });
  ASSERT_EQ(::write(file.get(), PatternTensor(kMiB, 5).data, kMiB), kMiB);
  fake.PassSegment(1, file.get());

  ExpectRefused("unknown", [](pb::MessageDescriptor& descriptor) { Lend(descriptor, 1, 2, 0); });
  ExpectRefused("outside", [](pb::MessageDescriptor& descriptor) {
    Lend(descriptor, 2, 1, kMiB - kSize + 1);
  });
  ExpectRefused("outside",
                [](pb::MessageDescriptor& descriptor) { Lend(descriptor, 3, 1, -kSize); });
  ExpectRefused("outside", [](pb::MessageDescriptor& descriptor) {
    Claim(descriptor, kMiB + 1);
    Lend(descriptor, 4, 1, 0);
  });
  const auto in_runs = [](std::uint64_t id, const std::vector<std::uint64_t>& runs) {
    return [=](pb::MessageDescriptor& descriptor) {
      pb::Loan loan;
      loan.set_id(id);
      loan.mutable_runs()->Assign(runs.begin(), runs.end());
      descriptor.set_channel("shm");
      descriptor.set_offer(loan.SerializeAsString());
    };
  };
  ExpectRefused("malformed", in_runs(5, {1, 0}));
  ExpectRefused("larger than its loan", in_runs(5, {1, 0, 1, 1, 256, 1}));
  ExpectRefused("outside", in_runs(6, {1, 0, 1, 1, kMiB, kSize}));
  ExpectRefused("more runs", in_runs(7, {1, 0, kSize, 1, 0, 0}));
  ExpectRefused("across two runs", [&](pb::MessageDescriptor& descriptor) {
    in_runs(8, {1, kMiB - 1, 1, 1, 0, kSize})(descriptor);
    pb::Tensors& tensors = *descriptor.mutable_tensors();
    tensors.mutable_names()->add_sizes(0);
    tensors.add_dtypes(tensors.dtypes(0));
    tensors.set_ranks("\1\1");
    tensors.add_extents(0);
    tensors.add_offsets(kSize);
  });
  ExpectCounted("a segment passed twice", [&] { fake.PassSegment(1, file.get()); });
  ExpectCounted("an empty packet", [&] { fake.lending().Pass(pb::Handoff(), -1); });

  pb::MessageDescriptor good = FakePeer::GoodDescriptor(kMiB, 5);
  Lend(good, 9, 1, 0);
  fake.Send(good);
  EXPECT_EQ(worker.Receive({.first = 5}), Path::kShm);

  // Its loan has been released, so the sender may be writing there.
  fake.Send(good);
  EXPECT_EQ(worker.ReceiveOrMiss({.first = 5}), 1U);
  fake.Await([](const pb::Frame& frame) { return frame.entry().has_rejection(); });

  pb::Handoff retire;
  retire.set_retire_segment(1);
  fake.lending().Send(retire);
  EXPECT_TRUE(worker.Reaches("pinned_bytes", 0));
  ExpectCounted("a segment retired twice", [&] { fake.lending().Send(retire); });
  ExpectRefused("unknown", [](pb::MessageDescriptor& descriptor) { Lend(descriptor, 10, 1, 0); });
}

TEST_F(BadInput, ADoubleReleaseFreesNothingElse) {
  fake.Greet();
  const std::uint64_t second = Parsed<pb::Loan>(LendTwice().entry().message().offer()).id();
  fake.borrowing().Release({second, second}, false);
  EXPECT_TRUE(worker.Reaches("arena_live_slots", 1));

  ExpectCounted("again", [&] { fake.borrowing().Release({second, second}, false); });
  ExpectCounted("never lent", [&] { fake.borrowing().Release({kHuge, UINT64_MAX}, false); });
  ExpectCounted("backwards", [&] { fake.borrowing().Release({second, 0}, false); });
  ExpectCounted("an empty packet", [&] { fake.borrowing().Pass(pb::Handoff(), -1); });
  EXPECT_EQ(worker.Stat("arena_live_slots"), 1);
  EXPECT_EQ(worker.Stat("held_bytes"), 2 * kMiB);
}

TEST_F(BadInput, APullFromOutsideAMessageGetsNoBytes) {
  fake.Greet();
  pb::Frame frame = fake.NewFrame();
  frame.mutable_channel()->set_channel("chunked");
  frame.mutable_channel()->set_seq(LendTwice().entry().seq());
  const auto pull = [&](std::uint64_t offset, std::uint64_t size) {
    pb::ChunkRange range;
    range.set_offset(offset);
    range.set_size(size);
    frame.mutable_channel()->set_body(range.SerializeAsString());
    fake.Send(frame);
  };
  ExpectCounted("past the end", [&] { pull(kMiB - 1, 2); });
  ExpectCounted("wrapping", [&] { pull(UINT64_MAX, 2); });
  ExpectCounted("too much", [&] { pull(0, kHuge); });
  pull(7, 1);
  const pb::Frame chunk =
      fake.Await([](const pb::Frame& any) { return any.channel().has_bytes(); });
  EXPECT_EQ(Parsed<pb::ChunkRange>(chunk.channel().body()).offset(), 7U);
}

pb::Hello HelloOfVersions(std::uint32_t oldest, std::uint32_t newest) {
  pb::Hello hello = FakePeer::GoodHello();
  hello.set_oldest_version(oldest);
  hello.set_version(newest);
  return hello;
}

TEST_F(BadInput, AHelloOfAnotherVersionIsRefused) {
  pb::Hello nameless = FakePeer::GoodHello();
  nameless.clear_name();
  for (const pb::Hello& hello : {HelloOfVersions(98, 99), HelloOfVersions(1, 1), nameless}) {
    fake.SendHello(hello);
    fake.Await([](const pb::Frame& frame) { return frame.has_hello(); });
  }
  fake.Send(fake.NewFrame());
  fake.Await([](const pb::Frame& frame) { return frame.has_hello_required(); });
  EXPECT_EQ(Refusals(), 3);
  EXPECT_EQ(worker.Logged({"'fake' speaks protocol version 99"}), 1);

  fake.Greet(FakePeer::GoodHello());
  ExpectGoodMessage();
}

// Whoever gave that answer may have gone, and its successor be reading the last hello.
TEST_F(Faults, ADiallerTakesOnlyTheAnswerToItsLastHello) {
  Worker sender("sender", sending);
  FakePeer fake(other_node.config());
  sender.Run([to = fake.Listen()](Self& self) {
    self->Send(to.str(), {}, {.timeout = 10min, .blocking = false});
  });
  const auto next = [&] {
    return fake.Await([](const pb::Frame& frame) { return !frame.hello().bulk(); });
  };
  const auto answer = [&](std::uint64_t serial) {
    pb::Hello hello = FakePeer::GoodHello();
    hello.set_serial(serial);
    fake.SendHello(hello);
    return next();
  };
  pb::Frame frame = answer(next().hello().serial() - 1);
  ASSERT_TRUE(frame.has_hello());  // It has given that attempt up, and opened no session.
  while (frame.has_hello()) frame = answer(frame.hello().serial());
  EXPECT_NE(frame.epoch(), 0U);
}

TEST_F(Faults, ASendToAPeerOfAnotherVersionNamesBoth) {
  Worker sender("sender", sending);
  FakePeer fake(other_node.config());
  const Text address = fake.Listen();
  EXPECT_TRUE(Raises<Timeout>([&] { sender.Send(address, {.timeout = 0s}); }));
  EXPECT_TRUE(Eventually([&] {
    fake.Await([](const pb::Frame& frame) { return frame.has_hello(); });
    fake.SendHello(HelloOfVersions(98, 99));
    return static_cast<bool>(Raises<Timeout>([&] { sender.Send(address, {.timeout = 20ms}); },
                                             {"version 99", "this release version 2"}));
  }));
}

}  // namespace
}  // namespace tensorferry::testing
