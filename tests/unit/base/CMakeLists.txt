tensorferry_suite(base . LINKS nlohmann_json::nlohmann_json)
