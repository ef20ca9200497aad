#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "gateway/inputs.h"
#include "gateway/state.h"

namespace tensorferry::gateway {

// One request, from its admission to its status. A subclass for each kind of call reads the request
// and writes its outputs. It goes in steps, which are tasks of its call: each names the next, and
// what one throws ends the request.
class Inference : public Call::Member, public std::enable_shared_from_this<Inference> {
 public:
  using Step = std::function<void()>;

  struct Description {
    std::string pipeline;
    std::string id;
    std::string parameters;  // A JSON object, or empty.
    std::string session;
    std::uint64_t priority = 0;
    std::optional<Duration> timeout;
    bool streams_input = false;  // It has any number of messages, and not one.
  };

  Inference(GatewayState& gateway, std::shared_ptr<Call> call);

  // Joins the call, and takes the first step.
  void Run();

 protected:
  virtual void Begin() = 0;
  virtual void OnOutput(const Message& message) = 0;
  // After the last output. It may still write or work, and then ends the request, or throws.
  virtual void OnLastOutput() { End(std::nullopt); }
  // False if other requests share the call.
  virtual bool owns_call() const { return true; }
  // Once the outputs have been written. It lets go of the request, and by default ends the call.
  virtual void Report(const std::optional<Failure>& failure);

  void Admit();
  // Read the call's first message and its later ones. `then` gets null after the last.
  void ReadFirst(std::function<void(grpc::ByteBuffer&)> then);
  void Read(std::function<void(grpc::ByteBuffer*)> then);
  // Call this once the first message has been destroyed.
  void EndRead() { read_room_.reset(); }
  // Runs `work`, which may touch only this request, and then `then`. Work on more than a few
  // `bytes` goes to another thread, so that it delays no other request.
  void Work(std::uint64_t bytes, Step work, Step then);

  // For work. Open checks a message's size. Parse charges for the memory that `message` takes,
  // until EndParse is told that it has been destroyed.
  RawRequest Open(grpc::ByteBuffer& buffer, int bulk_field) const;
  void Parse(const RawRequest& raw, google::protobuf::Message& message);
  // The same for other memory that is held until then.
  void ChargeForParse(std::uint64_t bytes);
  void EndParse();
  void Describe(Description description);
  void JoinSequence(Sequences::Marks marks);
  void Expect(protocol::Layout layout);
  Inputs& inputs() { return *inputs_; }

  // Finds the expected inputs room, and then runs `fill` as work.
  void Allocate(Step fill, Step then);
  bool expects_bytes() const { return inputs_.has_value(); }
  // Sends the expected message, if there is one. `more` runs once there is room for another.
  // Without it, the inputs end. The outputs follow from the first call on.
  void Submit(std::string meta, Step more);
  void Attempt(const Step& step);
  void End(std::optional<Failure> failure);

  bool has_ended() const { return ended_; }
  Call& call() { return *call_; }
  const pipeline::PipelineSpec& pipeline() const { return *pipeline_; }

 private:
  void OnTick(base::Time now) override;
  void OnAbort(const Failure& failure) override;

  // The step as a task, which does nothing once the request has ended.
  Step Later(Step step);
  // Runs `then` once there is room.
  void Await(std::shared_ptr<Admission::Claim>& claim, Admission::Room room, std::uint64_t bytes,
             Step then);
  void CheckUpload(base::Time now);
  void CountInputCharge(std::uint64_t bytes);
  void RequireInputs() const;
  void Route();
  void Forward();
  void GoOnWithInputs();
  // The same as a function for another thread.
  Step Posted(Step step);
  void WriteOutputs();
  void CheckOutput(const Tensor& tensor, const std::string& stage);
  void TimeOutput();
  void Record(Code code);
  void Conclude();

  GatewayState& gateway_;
  const std::shared_ptr<Call> call_;
  Statistics::Times times_;
  std::optional<pipeline::Span> span_;  // If it is traced.
  base::Time deadline_;
  const pipeline::PipelineSpec* pipeline_ = nullptr;
  pb::Route route_;
  std::string session_;
  std::optional<Admission::RequestReservation> reservation_;
  std::optional<Sequences::Turn> turn_;

  std::shared_ptr<Admission::Claim> read_room_;
  std::shared_ptr<Admission::Claim> arena_room_;
  std::weak_ptr<Admission::Claim> awaited_;
  base::Time awaited_since_;
  std::uint64_t parsed_bytes_ = 0;
  std::optional<Inputs> inputs_;
  bool streams_input_ = false;
  std::set<std::string, std::less<>> missing_inputs_;  // Declared, and not yet seen.
  std::shared_ptr<void> input_lease_;
  std::uint64_t input_charge_ = 0;
  std::uint64_t last_input_bytes_ = 0;
  // From Submit until it is forwarded.
  std::optional<internal::HeldTensors> held_;
  std::string meta_;
  Step more_;
  bool is_submitted_ = false;

  bool is_reading_ = false;
  base::Time upload_progress_;
  std::uint64_t bytes_since_progress_ = 0;

  // Meanwhile only its outputs are written, and an end waits.
  bool is_working_ = false;
  std::optional<Failure> abort_;
  std::optional<Failure> failure_while_working_;
  std::atomic<bool> is_aborted_{false};

  RoutedRequest* routed_ = nullptr;
  std::optional<base::Time> last_output_;
  std::set<std::string, std::less<>> missing_outputs_;  // Declared, and not yet seen.
  bool ended_ = false;
  bool concluded_ = false;
  std::optional<Failure> failure_;
};

// The advice that ends an error about the size of a message.
inline constexpr std::string_view kUseChunks =
    "Use the streaming call tensorferry.gateway.v1.GatewayService/Infer (tensorferry.client in "
    "Python), which takes tensors of any size in chunks";

}  // namespace tensorferry::gateway
