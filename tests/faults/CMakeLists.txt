tensorferry_suite(faults . LINKS tensorferry_endpoint PkgConfig::zmq)
