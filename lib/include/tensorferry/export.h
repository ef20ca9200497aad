#pragma once

// Marks what libtensorferry.so exports. Everything else in it is hidden.
#define TENSORFERRY_API __attribute__((visibility("default")))
