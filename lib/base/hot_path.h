#pragma once

// Every small message passes through dozens of short functions, whose calls would cost a third of
// its instructions. TF_HOT_PATH inlines all that a function calls, except for what is TF_RARE_PATH.
// Sanitized builds leave that out, since it would only make them slower to compile.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define TF_HOT_PATH
#else
#define TF_HOT_PATH [[gnu::flatten]]
#endif
#define TF_RARE_PATH [[gnu::noinline]]
