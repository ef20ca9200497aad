tensorferry_suite(protocol . LINKS tensorferry_protocol)
