// Streams, events and graph captures.

#include <cudaTypedefs.h>

#include <algorithm>
#include <utility>

#include "stand_in/driver_state.h"

namespace stand_in {
namespace {

CUevent Known(const Call& call, CUevent event) {
  if (!call.state.events.contains(event)) Abort("an event was used that does not exist");
  return event;
}

void PriorityRange(int* least, int* greatest) {
  const Call call("cuCtxGetStreamPriorityRange");
  Call::Context();
  *least = 0;
  *greatest = -5;
}

void CreateStream(CUstream* stream, unsigned flags, int priority) {
  Call call("cuStreamCreateWithPriority");
  *stream = call.NewStream(Call::Context(), (flags & CU_STREAM_NON_BLOCKING) == 0);
  (*stream)->has_priority = priority != 0;
}

// The one entry that takes a stream of another context.
void ContextOfStream(CUstream handle, CUcontext* context) {
  Call call("cuStreamGetCtx");
  const bool was_created =
      std::ranges::any_of(call.state.streams, [&](const auto& one) { return &one == handle; });
  *context = (was_created ? handle : call.Stream(handle))->context;
}

void SynchronizeStream(CUstream handle) {
  Call call("cuStreamSynchronize");
  // Even a broken context returns only once nothing of it runs.
  if (!ContextStack().empty() && ContextStack().back()->broken != CUDA_SUCCESS &&
      reinterpret_cast<std::uintptr_t>(handle) > 2) {
    call.Await({handle, handle->queued});
  }
  call.Unsafe();
  ++call.state.counts["spins"];
  call.Await(call.Queue(call.Stream(handle), {}));
}

void LaunchHostFunction(CUstream stream, CUhostFn function, void* argument) {
  Call call("cuLaunchHostFunc");
  call.Queue(call.Stream(stream), {.run = [=] {
               function(argument);
               return CUDA_SUCCESS;
             }});
}

void CreateEvent(CUevent* event, unsigned flags) {
  const Call call("cuEventCreate");
  *event = new CUevent_st{Call::Context(), flags};
  call.state.events.insert(*event);
  ++call.state.counts["events"];
}

void DestroyEvent(CUevent event) {
  const Call call("cuEventDestroy");
  call.state.events.erase(Known(call, event));
  --call.state.counts["events"];
  delete event;
}

void Record(CUevent event, CUstream handle) {
  Call call("cuEventRecord");
  CUstream stream = call.Stream(handle);
  Require(Known(call, event)->context == stream->context, CUDA_ERROR_INVALID_HANDLE);
  event->mark = call.Queue(stream, {});
}

void WaitForEvent(CUstream stream, CUevent event, unsigned flags) {
  Call call("cuStreamWaitEvent");
  Require(flags == 0);
  call.Queue(call.Stream(stream), {.after = {Known(call, event)->mark}});
}

void SynchronizeEvent(CUevent event) {
  Call call("cuEventSynchronize");
  call.Unsafe();
  if ((Known(call, event)->flags & CU_EVENT_BLOCKING_SYNC) == 0) ++call.state.counts["spins"];
  call.Await(event->mark);
}

void QueryEvent(CUevent event) {
  Call call("cuEventQuery");
  call.Unsafe();
  const CUresult broken = Known(call, event)->context->broken;
  Require(broken == CUDA_SUCCESS, broken);
  Require(Call::Reached(event->mark), CUDA_ERROR_NOT_READY);
}

void BeginCapture(CUstream stream, CUstreamCaptureMode) {
  Call call("cuStreamBeginCapture");
  call.Stream(stream)->capture = CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

void IsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  Call call("cuStreamIsCapturing");
  *status = call.Stream(stream)->capture;
}

void EndCapture(CUstream stream, CUgraph* graph) {
  Call call("cuStreamEndCapture");
  *graph = nullptr;
  Require(std::exchange(call.Stream(stream)->capture, CU_STREAM_CAPTURE_STATUS_NONE) ==
              CU_STREAM_CAPTURE_STATUS_ACTIVE,
          CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

STAND_IN_ENTRY(cuCtxGetStreamPriorityRange, 5050, PriorityRange);
STAND_IN_ENTRY(cuStreamCreateWithPriority, 5050, CreateStream);
STAND_IN_ENTRY(cuStreamGetCtx, 9020, ContextOfStream);
STAND_IN_ENTRY(cuStreamSynchronize, 2000, SynchronizeStream);
STAND_IN_ENTRY(cuLaunchHostFunc, 10000, LaunchHostFunction);
STAND_IN_ENTRY(cuEventCreate, 2000, CreateEvent);
STAND_IN_ENTRY(cuEventDestroy, 4000, DestroyEvent);
STAND_IN_ENTRY(cuEventRecord, 2000, Record);
STAND_IN_ENTRY(cuStreamWaitEvent, 3020, WaitForEvent);
STAND_IN_ENTRY(cuEventQuery, 2000, QueryEvent);
STAND_IN_ENTRY(cuEventSynchronize, 2000, SynchronizeEvent);
STAND_IN_ENTRY(cuStreamBeginCapture, 10010, BeginCapture);
STAND_IN_ENTRY(cuStreamIsCapturing, 10000, IsCapturing);
STAND_IN_ENTRY(cuStreamEndCapture, 10000, EndCapture);

}  // namespace
}  // namespace stand_in
