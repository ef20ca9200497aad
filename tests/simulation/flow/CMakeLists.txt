tensorferry_suite(flow . LINKS tensorferry_pipeline)
