#pragma once

#include "base/clock.h"

// Where every core is copying a large payload, a thread that a small message wakes would wait for
// the scheduler's next tick, some milliseconds away. So such copies give way between their pieces.
// They do that only while this process has small messages, since beside other busy threads it
// costs them up to half of their speed.
namespace tensorferry::base {

// A message with a small payload has been sent or received.
void NoteSmallMessage(Time now);
bool HasSmallMessages();
void YieldToSmallMessages();

}  // namespace tensorferry::base
