tensorferry_suite(io .)
