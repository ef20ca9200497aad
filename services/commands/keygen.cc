#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <span>

#include "base/text.h"
#include "cli/command.h"
#include "cli/system.h"
#include "cli/terminal.h"
#include "transport/keys.h"

namespace tensorferry::cli {
namespace {

// A file that must be new, and is removed again unless it is kept.
class NewFile {
 public:
  NewFile(std::string path, mode_t mode, const std::string& text) : path_(std::move(path)) {
    const io::Fd file = io::Fd::Open(
        [&] { return ::open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode); });
    Require(static_cast<bool>(file), "create", path_);
    try {
      WriteAll(file, std::as_bytes(std::span(text)), path_);
    } catch (...) {
      ::unlink(path_.c_str());
      throw;
    }
  }
  ~NewFile() {
    if (!kept_) ::unlink(path_.c_str());
  }
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;

  std::string Keep() {
    kept_ = true;
    return base::Quote(path_);
  }

 private:
  std::string path_;
  bool kept_ = false;
};

int RunKeygen(const Invocation& invocation) {
  const std::string& stem = invocation.Get("NAME");
  const transport::KeyPair pair = transport::KeyPair::Generate();
  NewFile secret(stem + ".key", 0600, fmt::format("secret {}\n", transport::ToHex(pair.secret)));
  NewFile shared(stem + ".pub", 0644,
                 fmt::format("public {}\n", transport::ToHex(pair.public_key)));
  Print("{} is the secret key: give it to its endpoint as curve.key.", secret.Keep());
  Print("{} is the public key: add its line to each peer's curve.allow.", shared.Keep());
  return EXIT_SUCCESS;
}

Command KeygenCommand() {
  return {.name = "keygen",
          .summary = "Make a CURVE key pair, for talking across nodes",
          .examples = {"tensorferry keygen cluster"},
          .parameters = {{"NAME", "", "Writes NAME.key and NAME.pub, which must not exist.",
                          Arity::kRequired}},
          .kind = Kind::kPlain,
          .run = RunKeygen};
}

const Registration kKeygenRegistration(KeygenCommand);

}  // namespace
}  // namespace tensorferry::cli
