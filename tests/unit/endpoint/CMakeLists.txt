tensorferry_suite(endpoint . LINKS tensorferry_endpoint)
