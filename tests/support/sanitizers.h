#pragma once

// For leaving out, at compile time, the tests that a sanitizer cannot run.
#ifndef __has_feature
#define __has_feature(feature) 0  // NOLINT: the name is Clang's.
#endif

#if defined(__SANITIZE_THREAD__) || __has_feature(thread_sanitizer)
#define UNDER_THREAD_SANITIZER
#endif

#if defined(UNDER_THREAD_SANITIZER) || defined(__SANITIZE_ADDRESS__) || \
    __has_feature(address_sanitizer)
#define UNDER_SANITIZER
#endif
