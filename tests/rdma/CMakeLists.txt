tensorferry_suite(rdma . LINKS fault_support)
