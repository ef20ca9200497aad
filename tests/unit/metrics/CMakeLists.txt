tensorferry_suite(metrics . LINKS tensorferry_metrics)
