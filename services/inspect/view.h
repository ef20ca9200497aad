#pragma once

#include <string>
#include <vector>

#include "inspect/node_reports.h"

// A node's reports as tables for people, and as JSON for programs. Rates are since `before`.
namespace tensorferry::inspect {

std::vector<std::string> DrawReports(const NodeReports& node, const NodeReports& before);
std::string ReportsJson(const NodeReports& node, const NodeReports& before);

}  // namespace tensorferry::inspect
