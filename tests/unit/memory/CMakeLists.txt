find_package(rapidcheck REQUIRED)
tensorferry_suite(memory . LINKS tensorferry_device rapidcheck)
