#include "support/generated_docs.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <sstream>

namespace tensorferry::testing {

void ExpectGeneratedTable(const std::string& page, const std::string& table) {
  const std::string path = TENSORFERRY_SOURCE_DIR "/docs/" + page;
  std::ostringstream contents;
  contents << std::ifstream(path).rdbuf();
  std::string text = contents.str();

  const std::string opening = "<!-- generated: begin -->\n";
  ASSERT_NE(text.find(opening), std::string::npos) << path;
  const std::size_t begin = text.find(opening) + opening.size();
  const std::size_t end = text.find("<!-- generated: end -->", begin);
  ASSERT_NE(end, std::string::npos) << path;

  std::string found = text.substr(begin, end - begin);
  if (std::getenv("UPDATE_DOCS") != nullptr) {
    std::ofstream(path) << text.replace(begin, end - begin, table);
    found = table;
  }
  EXPECT_EQ(found, table) << "To update " << page << ": UPDATE_DOCS=1 ./dev test -R ReferencePage";
}

}  // namespace tensorferry::testing
