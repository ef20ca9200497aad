#pragma once

#include <string>
#include <vector>

#include "inspect/census.h"

// A census for people, and for programs. Rates are since `before`.
namespace tensorferry::inspect {

std::vector<std::string> DrawCensus(const Census& census, const Census& before);
std::string CensusJson(const Census& census, const Census& before);

}  // namespace tensorferry::inspect
