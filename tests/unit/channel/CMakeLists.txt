tensorferry_suite(channel . LINKS tensorferry_channel)
