tensorferry_suite(gateway . LINKS tensorferry_gateway)
