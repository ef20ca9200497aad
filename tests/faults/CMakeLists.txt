tensorferry_suite(faults . LINKS tensorferry_endpoint PkgConfig::zmq)

# All of it again, with every endpoint on the ring lane.
gtest_discover_tests(faults_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                     TEST_PREFIX Ring. TEST_FILTER -*Security*:*Network*:*Gibibytes*/file:*Gibibytes*/inline
                     PROPERTIES LABELS ring TIMEOUT 180 ENVIRONMENT TEST_RING_SPIN=20us)
