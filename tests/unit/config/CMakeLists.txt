tensorferry_suite(config . LINKS nlohmann_json::nlohmann_json)
