tensorferry_suite(pipeline . LINKS tensorferry_pipeline)
