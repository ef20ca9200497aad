#include <sysexits.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "cli/command_line.h"
#include "cli/stop.h"
#include "cli/system.h"
#include "cli/terminal.h"
#include "io/standard_streams.h"
#include "tensorferry/error.h"

namespace tensorferry::cli {
namespace {

int Fail(const std::exception& error, int status) {
  Complain("{}", error.what());
  return status;
}

int Run(int argc, const char* const* argv) {
  try {
    const std::optional<CommandLine> line = ParseCommandLine(argc, argv);
    if (!line) return EXIT_SUCCESS;
    if (line->command.kind != Kind::kSubprocess) CatchStopSignals();
    return line->command.run(line->invocation);
  } catch (const UsageError& error) {
    return Fail(error, EX_USAGE);
  } catch (const ConfigError& error) {
    return Fail(error, EX_CONFIG);
  } catch (const Stopped& stopped) {
    return Fail(stopped, stopped.status());
  } catch (const ProcessFailed& failed) {
    return Fail(failed, failed.status());
  } catch (const std::exception& error) {
    return Fail(error, EXIT_FAILURE);
  }
}

}  // namespace
}  // namespace tensorferry::cli

int main(int argc, char** argv) {
  // A closed pipe or a limit on file size is then an error like any other.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // Where a parent has left this ignored, the kernel would discard our children's exit statuses.
  std::signal(SIGCHLD, SIG_DFL);
  tensorferry::io::ReserveStandardStreams();
  const int status = tensorferry::cli::Run(argc, argv);
  if (status != EXIT_SUCCESS || std::ferror(stdout) == 0) return status;
  tensorferry::cli::Complain("could not write to standard output");
  return EXIT_FAILURE;
}
