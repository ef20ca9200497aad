#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdlib>

#include "cli/command.h"
#include "cli/stop.h"
#include "cli/terminal.h"
#include "config/units.h"
#include "inspect/view.h"
#include "tensorferry/error.h"

namespace tensorferry::inspect {
namespace {

Duration IntervalOf(const cli::Invocation& invocation) try {
  if (!invocation.Has("--interval")) return std::chrono::seconds(1);
  const Duration interval = config::ParseDuration(invocation.Get("--interval"));
  if (interval >= std::chrono::milliseconds(10) && interval <= std::chrono::hours(1))
    return interval;
  throw cli::UsageError("--interval takes 10ms to 1h");
} catch (const Error& error) {
  throw cli::UsageError(std::string("--interval: ") + error.what());
}

// Draws over the last frame. The terminal cuts long lines.
void Redraw(std::vector<std::string> lines) {
  winsize size{};
  ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
  if (size.ws_row > 2 && lines.size() >= size.ws_row) {
    lines.resize(size.ws_row - 2U);
    lines.emplace_back("... --once shows it all");
  }
  std::string frame = "\x1b[?7l\x1b[H";
  for (const std::string& line : lines)
    frame += (&line == lines.data() ? "" : "\n") + line + "\x1b[K";
  cli::PrintLine(frame + "\x1b[J\x1b[?7h");
}

int RunTop(const cli::Invocation& invocation) {
  const Duration interval = IntervalOf(invocation);
  const bool live =
      !invocation.Has("--once") && !invocation.Has("--json") && ::isatty(STDOUT_FILENO) != 0;
  NodeReports before = NodeReports::Take(invocation.config);
  if (live) Redraw(DrawReports(before, {}));
  while (!cli::AwaitStop(interval)) {
    NodeReports node = NodeReports::Take(invocation.config);
    if (live) {
      Redraw(DrawReports(node, before));
      before = std::move(node);
      continue;
    }
    for (const std::string& line : invocation.Has("--json") ? std::vector{ReportsJson(node, before)}
                                                            : DrawReports(node, before))
      cli::PrintLine(line);
    return EXIT_SUCCESS;
  }
  if (!live) throw cli::Stopped();
  return EXIT_SUCCESS;
}

cli::Command TopCommand() {
  return {.name = "top",
          .summary = "Show every endpoint of this node: its arena, rates, peers and oldest slots",
          .examples = {"tensorferry top", "tensorferry top --json --run-dir /run/ferry"},
          .parameters = {{"--json", "", "Print one view, as JSON."},
                         {"--once", "", "Print one view, as when the output is not a terminal."},
                         {"--interval", "DURATION",
                          "Between views, and what rates are taken over. Default: 1s."}},
          .run = RunTop};
}

const cli::Registration kTopRegistration(TopCommand);

}  // namespace
}  // namespace tensorferry::inspect
