#pragma once

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <functional>
#include <sstream>
#include <string>

#include "tensorferry/error.h"

namespace tensorferry::testing {

// The message of the ConfigError that `call` throws.
inline std::string Refusal(const std::function<void()>& call) {
  try {
    call();
  } catch (const ConfigError& error) {
    return error.what();
  }
  return "(accepted)";
}

// Runs `body` in a forked child. Its result, or the signal that ended it, negated.
inline int InChild(const std::function<int()>& body) {
  const pid_t child = ::fork();
  if (child == 0) ::_exit(body());
  int status = 0;
  EXPECT_EQ(::waitpid(child, &status, 0), child);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

// Checks the generated part of a page under docs/. With UPDATE_DOCS set, rewrites it first.
inline void ExpectGeneratedTable(const std::string& page, const std::string& table) {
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
