# The suites of the hardware channels drive processes in the same way.
set(support fixture.cc isolation.cc proxy.cc worker.cc worker_steps.cc)
add_library(fault_support OBJECT ${support})
target_link_libraries(fault_support PUBLIC test_support tensorferry_endpoint)

tensorferry_suite(faults . LINKS fault_support PkgConfig::zmq WITHOUT ${support})

# All of it again, with every endpoint on the ring lane.
gtest_discover_tests(faults_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                     TEST_PREFIX Ring. TEST_FILTER -*Security*:*Network*:*Gibibytes*/file:*Gibibytes*/inline
                     PROPERTIES LABELS ring TIMEOUT 180 ENVIRONMENT TEST_RING_SPIN=20us)
