#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "tensorferry/config.h"

// A command is one file under services/, with a Command and a Registration of it.
namespace tensorferry::cli {

// The command line is wrong. The program exits with 64.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

enum class Arity : std::uint8_t { kOptional, kRequired, kAny, kSome };

struct Parameter {
  std::string name;        // "--out" is an option, and "FILE" a positional argument.
  std::string value_name;  // An option without one is a switch.
  std::string help;
  Arity arity = Arity::kOptional;
};

// What the command line gave.
struct Invocation {
  // Values by parameter name. A parameter that was not given has none.
  std::map<std::string, std::vector<std::string>> values;
  // The defaults, then the file, the variables and the flags. A service that was given no
  // `metrics.listen` has pipeline::kAnyMetricsPort.
  Config config;

  bool Has(const std::string& name) const { return !All(name).empty(); }
  const std::string& Get(const std::string& name) const { return All(name).back(); }
  const std::vector<std::string>& All(const std::string& name) const { return values.at(name); }
  // Throws UsageError unless the value is a whole number from 1 up.
  std::optional<std::uint64_t> Count(const std::string& name) const;
};

enum class Kind : std::uint8_t {
  kTool,        // Takes the settings.
  kService,     // The same, and serves metrics by default.
  kSubprocess,  // Started by another command, and left out of the help.
  kChecker,     // Has the settings' flags, and reads them itself, so that it can report on them.
  kPlain,       // Takes no settings.
};

struct Command {
  std::string name;
  std::string summary;
  std::vector<std::string> examples;  // Whole command lines.
  std::vector<Parameter> parameters;
  Kind kind = Kind::kTool;
  // Applies settings that override the defaults, and that every other source overrides.
  void (*underlay)(Invocation&) = nullptr;
  // Returns the exit status, or throws.
  int (*run)(const Invocation&) = nullptr;
};

// Adds a command to the program. Define one at namespace scope.
class Registration {
 public:
  explicit Registration(Command (*describe)()) noexcept;
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;

  // Every command, by name.
  static std::vector<Command> Commands();

 private:
  Command (*describe_)();
  const Registration* next_;
};

}  // namespace tensorferry::cli
