#include "conformance/fixture.h"

namespace tensorferry::testing {
namespace {

void Listen(Config& config) { config.listen = "tcp://127.0.0.1:0"; }

const Way kWays[] = {
    // NOLINT(modernize-avoid-c-arrays)
    {"Shm", Path::kShm, true, [](Config&) {}},
    {"File", Path::kFile, true,
     [](Config& config) {
       config.paths = {Path::kFile, Path::kInline};
     }},
    {"InlineOnOneNode", Path::kInline, true,
     [](Config& config) { config.paths = {Path::kInline}; }},
    {"InlineOverTcp", Path::kInline, false, Listen},
};

}  // namespace

INSTANTIATE_TEST_SUITE_P(Paths, Conformance, ::testing::ValuesIn(kWays),
                         [](const auto& info) { return info.param.name; });

Conformance::Conformance()
    : sender_config(node.config()),
      receiver_config(GetParam().same_node ? node.config() : other_node.config()) {
  GetParam().configure(sender_config);
  GetParam().configure(receiver_config);
}

Conformance::~Conformance() = default;

Endpoint& Conformance::sender() {
  return sender_ ? *sender_ : sender_.emplace("sender", sender_config);
}

Endpoint& Conformance::receiver() {
  return receiver_ ? *receiver_ : receiver_.emplace("receiver", receiver_config);
}

Delivery Conformance::Send(std::uint64_t size, std::uint64_t seed, const SendOptions& options) {
  return sender().Send(receiver().address(), {PatternTensor(size, seed)}, options);
}

Message Conformance::Recv(RecvOptions options) {
  options.timeout = options.timeout.value_or(kPatient);
  return receiver().Recv(options);
}

::testing::AssertionResult Conformance::Receives(std::uint64_t size, std::uint64_t seed,
                                                 const RecvOptions& options) {
  return HasPattern(Recv(options)["x"].bytes(), size, seed);
}

::testing::AssertionResult Conformance::Reaches(Endpoint& endpoint, const std::string& metric,
                                                double value) {
  if (Eventually([&] { return endpoint.stats().at(metric) == value; }))
    return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << metric << " of " << endpoint.name() << " stays at "
                                       << endpoint.stats().at(metric) << ", not " << value;
}

::testing::AssertionResult Conformance::AllSlotsReturn() {
  const auto senders = Reaches(sender(), "arena_live_slots", 0);
  return senders ? Reaches(receiver(), "arena_live_slots", 0) : senders;
}

}  // namespace tensorferry::testing
