#include "gateway/admission.h"

#include <gmock/gmock.h>

#include <future>
#include <list>

#include "pipeline/status.h"
#include "support/errors.h"
#include "support/sandbox.h"

namespace tensorferry::gateway {
namespace {

using pipeline::Failure;
using testing::Raises;
using Request = Admission::RequestReservation;
using Stream = Admission::StreamReservation;

constexpr base::Time kWithoutWaiting{};

class Admitting : public ::testing::Test {
 protected:
  pipeline::GatewaySpec limits_{.max_requests = 3, .max_bytes = 100, .max_message = 30};
  metrics::Recorder recorder_;
  Admission admission_{limits_, recorder_};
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
  Request first(admission_);
  Request second(admission_);
  first.Charge(100);
  first.BeginRead(kWithoutWaiting);
  EXPECT_TRUE(Raises<Failure>([&] { second.BeginRead(kWithoutWaiting); }, {"still arriving"}));
  auto waiting = std::async(
      std::launch::async, [&] { second.BeginRead(base::Clock::now() + std::chrono::seconds(60)); });
  EXPECT_TRUE(testing::Eventually([&] { return admission_.has_waiting_readers(); }));
  first.EndRead();
  EXPECT_EQ(waiting.wait_for(std::chrono::seconds(30)), std::future_status::ready);
  waiting.get();
}

TEST_F(Admitting, StreamsLeaveAQuarterAndOnlyTheFirstIsFree) {
  std::list<Stream> streams;
  for (int i = 0; i < 2; ++i) streams.emplace_back(admission_, kWithoutWaiting);
  EXPECT_TRUE(Raises<Failure>([&] { streams.emplace_back(admission_, kWithoutWaiting); },
                              {"2 streams are open"}));
  Request request(admission_);
  request.Charge(70);
  EXPECT_THROW(request.Charge(1), Failure);
  streams.pop_front();
  request.Charge(30);
}

}  // namespace
}  // namespace tensorferry::gateway
