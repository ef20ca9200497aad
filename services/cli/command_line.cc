#include "cli/command_line.h"

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>

#include "base/text.h"
#include "cli/settings.h"
#include "cli/terminal.h"
#include "config/settings.h"
#include "config/words.h"

namespace tensorferry::cli {
namespace {

constexpr std::size_t kHelpColumn = 30;
constexpr std::size_t kHelpWidth = 100;
constexpr const char* kSettingsGroup =
    "Settings (a flag beats its variable, as in TENSORFERRY_ARENA_MAX, which beats the file)";

std::string Wrap(const std::string& text) {
  std::string wrapped;
  std::size_t column = kHelpColumn;
  for (const std::string& word : CLI::detail::split(text, ' ')) {
    const bool fits = column + word.size() < kHelpWidth;
    if (!wrapped.empty()) wrapped += fits ? ' ' : '\n';
    column = (fits ? column : kHelpColumn) + word.size() + 1;
    wrapped += word;
  }
  return wrapped;
}

std::string Examples(const std::vector<std::string>& lines) {
  std::string text = lines.size() == 1 ? "Example:" : "Examples:";
  for (const std::string& line : lines) text += "\n  " + line;
  return text;
}

CLI::Option* Add(CLI::App& app, const Parameter& parameter) {
  const std::string help = Wrap(parameter.help);
  const bool is_switch = parameter.name.starts_with("-") && parameter.value_name.empty();
  CLI::Option* option = is_switch ? app.add_flag(parameter.name)->description(help)
                                  : app.add_option(parameter.name, CLI::callback_t(), help);
  option->type_name(parameter.value_name);
  option->required(parameter.arity == Arity::kRequired || parameter.arity == Arity::kSome);
  if (parameter.arity == Arity::kAny || parameter.arity == Arity::kSome) {
    return option->expected(1, -1)->allow_extra_args();
  }
  return option->take_last();
}

void AddSettings(CLI::App& app, Kind kind) {
  Add(app, {kConfigFlag, "FILE", "A YAML file of settings. Default: TENSORFERRY_CONFIG."})
      ->group(kSettingsGroup);
  const Config defaults = Defaults(kind);
  for (const config::Setting& setting : config::Settings()) {
    const std::string_view value_name = setting.value_name == "BOOL" ? "" : setting.value_name;
    Add(app, {config::FlagName(setting), std::string(value_name),
              fmt::format("{} Default: {}.", setting.help, config::Show(setting, defaults))})
        ->group(kSettingsGroup);
  }
}

void Add(CLI::App& app, const Command& command) {
  CLI::App* added = app.add_subcommand(command.name, command.summary);
  added->group(command.kind == Kind::kSubprocess ? "" : "Commands");
  // The examples go above the long list of settings.
  added->preparse_callback([added, &command](std::size_t /*arguments*/) {
    added->description(command.summary + "\n\n" + Examples(command.examples) + "\n");
  });
  for (const Parameter& parameter : command.parameters) Add(*added, parameter);
  if (command.kind != Kind::kPlain) AddSettings(*added, command.kind);
}

[[noreturn]] void Explain(const CLI::App& app, const CLI::ParseError& error) {
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  const CLI::App& scope = chosen.empty() ? app : *chosen.front();
  std::vector<std::string> names;
  for (const CLI::App* command : scope.get_subcommands({})) {
    if (!command->get_group().empty()) names.push_back(command->get_name());
  }
  for (const CLI::Option* option : scope.get_options()) {
    for (const std::string& name : option->get_lnames()) names.push_back("--" + name);
  }

  std::string problem = error.what();
  const std::vector<std::string> extra = scope.remaining();
  if (!extra.empty() && (chosen.empty() || extra.front().starts_with("-"))) {
    const std::string word = extra.front().substr(0, extra.front().find('='));
    const std::vector<std::string_view> known(names.begin(), names.end());
    problem = fmt::format("{} is unknown; the nearest is {}", base::Quote(word),
                          config::Nearest(word, known));
  } else if (chosen.empty()) {
    problem = "a command is required";
  }
  throw UsageError(fmt::format("{}. See `tensorferry {}--help`.", problem,
                               chosen.empty() ? "" : scope.get_name() + " "));
}

}  // namespace

std::optional<CommandLine> ParseCommandLine(int argc, const char* const* argv) {
  const std::vector<Command> commands = Registration::Commands();
  CLI::App app("Moves tensors between the processes of an inference system.\n", "tensorferry");
  app.get_formatter()->column_width(kHelpColumn);
  app.get_formatter()->label("SUBCOMMAND", "COMMAND");
  app.set_version_flag("--version", "tensorferry " TENSORFERRY_VERSION, "Print the version");
  app.require_subcommand(1);
  for (const Command& command : commands) Add(app, command);
  app.footer(Examples({"tensorferry demo", "tensorferry recv --help"}));

  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForVersion& version) {
    Print("{}", version.what());
    return std::nullopt;
  } catch (const CLI::CallForHelp&) {
    std::string help = app.help();
    Print("{}", CLI::detail::rtrim(help));
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    Explain(app, error);
  }

  const CLI::App& chosen = *app.get_subcommands().front();
  CommandLine line{*std::find_if(commands.begin(), commands.end(), [&](const Command& command) {
    return command.name == chosen.get_name();
  })};
  for (const CLI::Option* option : chosen.get_options()) {
    line.invocation.values[option->get_name()] = option->results();
  }
  if (line.command.kind != Kind::kPlain && line.command.kind != Kind::kChecker)
    ResolveSettings(line.command, line.invocation);
  return line;
}

}  // namespace tensorferry::cli
