#include "gateway/admission.h"

#include <gmock/gmock.h>

#include <list>

#include "pipeline/status.h"
#include "support/errors.h"
#include "support/sandbox.h"

namespace tensorferry::gateway {
namespace {

using pipeline::Failure;
using testing::Raises;
using Request = Admission::RequestReservation;
using Claim = Admission::Claim;
using ::testing::HasSubstr;

class Admitting : public ::testing::Test {
 protected:
  Claim& Ask(Admission::Room room, std::uint64_t bytes = 0) {
    return claims_.emplace_back(admission_, room, bytes, [this] { ++wakes_; });
  }

  metrics::Recorder recorder_{Duration::zero()};
  std::shared_ptr<Admission> shared_ = std::make_shared<Admission>(
      pipeline::GatewaySpec{.max_requests = 3, .max_bytes = 100, .max_message = 30}, 50, recorder_);
  Admission& admission_ = *shared_;
  int wakes_ = 0;
  std::list<Claim> claims_;
};

TEST_F(Admitting, RefusesRequestsBeyondMaxRequestsUntilOneEnds) {
  std::list<Request> requests;
  for (int i = 0; i < 3; ++i) requests.emplace_back(admission_);
  EXPECT_TRUE(Raises<Failure>([&] { requests.emplace_back(admission_); }, {"max_requests"}));
  requests.pop_front();
  requests.emplace_back(admission_);
  EXPECT_EQ(admission_.requests(), 3);
}

TEST_F(Admitting, RefusesEveryRequestOnceClosed) {
  admission_.Close();
  EXPECT_TRUE(Raises<Failure>([&] { const Request request(admission_); }, {"stopping"}));
}

TEST_F(Admitting, RequestsShareMaxBytes) {
  std::optional<Request> first(std::in_place, admission_);
  Request second(admission_);
  first->Charge(60);
  EXPECT_TRUE(Raises<Failure>([&] { second.Charge(41); }, {"would pass gateway.max_bytes"}));
  second.Charge(40);
  first.reset();
  EXPECT_TRUE(Raises<Failure>([&] { second.Charge(61); }, {"the request takes"}));
  EXPECT_TRUE(Raises<Failure>([&] { second.Charge(UINT64_MAX); }, {"the request takes"}));
  second.Charge(60);
}

TEST_F(Admitting, OneReaderAlwaysFitsAndTheNextWaitsForIt) {
  Request request(admission_);
  request.Charge(100);
  EXPECT_TRUE(Ask(Admission::kMessage).granted());
  EXPECT_FALSE(admission_.IsWantedSince(base::Clock::now()));
  const Claim& second = Ask(Admission::kMessage);
  EXPECT_FALSE(second.granted());
  EXPECT_THAT(second.Refusal().what(), HasSubstr("still arriving"));
  EXPECT_TRUE(admission_.IsWantedSince(base::Clock::now()));
  claims_.pop_front();
  EXPECT_TRUE(second.granted());
  EXPECT_EQ(wakes_, 1);
}

TEST_F(Admitting, StreamsLeaveAQuarterAndOnlyTheFirstIsFree) {
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(Ask(Admission::kStream).granted());
  EXPECT_FALSE(Ask(Admission::kStream).granted());
  EXPECT_THAT(claims_.back().Refusal().what(), HasSubstr("2 streams are open"));
  claims_.pop_back();
  Request request(admission_);
  request.Charge(70);
  EXPECT_THROW(request.Charge(1), Failure);
  claims_.pop_front();
  request.Charge(30);
}

TEST_F(Admitting, InputsTakeTheirShareOfTheArenaInOrder) {
  EXPECT_TRUE(Ask(Admission::kArena, 40).granted());
  const Claim& large = Ask(Admission::kArena, 60);
  const Claim& small = Ask(Admission::kArena, 10);
  EXPECT_FALSE(large.granted() || small.granted());
  claims_.pop_front();
  EXPECT_TRUE(large.granted());
  EXPECT_FALSE(small.granted());
  claims_.pop_front();
  EXPECT_TRUE(small.granted());
}

}  // namespace
}  // namespace tensorferry::gateway
