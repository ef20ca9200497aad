tensorferry_suite(conformance . LINKS tensorferry_endpoint)
