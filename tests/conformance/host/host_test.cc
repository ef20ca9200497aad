#include "conformance/fixture.h"

namespace tensorferry::testing {
namespace {

INSTANTIATE_TEST_SUITE_P(Host, Conformance, ::testing::ValuesIn(Ways(&kHostPlacement)), NameOfWay);

}  // namespace
}  // namespace tensorferry::testing
