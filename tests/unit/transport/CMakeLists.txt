tensorferry_suite(transport . LINKS tensorferry_transport)
