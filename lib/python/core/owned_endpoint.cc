#include "core/owned_endpoint.h"

#include <chrono>
#include <set>
#include <string>

#include "base/fork.h"
#include "core/convert.h"
#include "core/gil.h"

namespace tensorferry::python {
namespace {

// The GIL guards it.
struct LiveEndpoints {
  std::set<OwnedEndpoint*> all;
};

}  // namespace

Config ToConfig(nb::handle file, const nb::dict& settings) {
  Config config = Config::FromEnvironment();
  if (!file.is_none()) config.ApplyFile(Text(file, "config"));
  for (const auto [key, value] : settings) config.Set(Text(key, "a key"), Text(value, "a value"));
  return config;
}

OwnedEndpoint::OwnedEndpoint(nb::handle name, nb::handle file, const nb::dict& settings) {
  const Config config = ToConfig(file, settings);
  const std::string text = OptionalText(name, "name").value_or("");
  endpoint_ = WithoutGil([&] { return Endpoint(text, config); });
  base::PerProcess<LiveEndpoints>().all.insert(this);
}

OwnedEndpoint::~OwnedEndpoint() {
  base::PerProcess<LiveEndpoints>().all.erase(this);
  ResetWithoutGil(endpoint_);
}

void OwnedEndpoint::CloseAll() {
  for (OwnedEndpoint* owned : base::PerProcess<LiveEndpoints>().all) {
    try {
      (*owned)->Close(std::chrono::milliseconds(500));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the flush at exit has logged it.
    }
  }
}

Target ToTarget(nb::handle to, const char* what) {
  if (nb::isinstance<Peer>(to)) return nb::cast<const Peer&>(to);
  return Text(to, what);
}

}  // namespace tensorferry::python
