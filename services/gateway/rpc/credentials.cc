#include "gateway/rpc/credentials.h"

#include <fmt/core.h>
#include <openssl/pem.h>

#include "base/text.h"
#include "gateway/state.h"

namespace tensorferry::gateway {
namespace {

// Null if the text holds none. The empty password keeps OpenSSL from asking for one.
template <typename Object>
std::shared_ptr<Object> ReadPem(const std::string& text,
                                Object* (*read)(BIO*, Object**, pem_password_cb*, void*),
                                void (*destroy)(Object*)) {
  const std::shared_ptr<BIO> source(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())),
                                    BIO_free);
  std::string password;
  return {read(source.get(), nullptr, nullptr, password.data()), destroy};
}

// Given its connections by another listener, gRPC would start anyway, and then fail each of them.
void CheckPem(const TlsFiles& files) {
  const auto certificate = ReadPem(files.certificate, PEM_read_bio_X509, X509_free);
  const auto key = ReadPem(files.key, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (!certificate || !key || X509_check_private_key(certificate.get(), key.get()) != 1)
    throw ConfigError("gateway.tls_cert and gateway.tls_key are not PEM that belongs together");
  if (!files.client_ca.empty() && !ReadPem(files.client_ca, PEM_read_bio_X509, X509_free))
    throw ConfigError("gateway.tls_client_ca is not PEM");
}

}  // namespace

std::optional<TlsFiles> TlsFor(const pipeline::GatewaySpec& spec, const std::string& host_name,
                               const std::string& port) {
  const std::vector<std::string> hosts = LookUp(host_name);
  if (spec.tls_cert.empty() != spec.tls_key.empty() ||
      (spec.tls_cert.empty() && !spec.tls_client_ca.empty())) {
    throw ConfigError("TLS needs both gateway.tls_cert and gateway.tls_key");
  }
  if (spec.tls_cert.empty()) {
    const auto is_loopback = [](const std::string& host) {
      return host == "::1" || host.starts_with("127.");
    };
    if (spec.insecure || std::ranges::all_of(hosts, is_loopback)) return std::nullopt;
    throw ConfigError(
        fmt::format("{} would be open to other machines without TLS. Set gateway.tls_cert "
                    "and gateway.tls_key, "
                    "or gateway.insecure: true if the network is trusted",
                    port));
  }
  TlsFiles files{ReadSecret("tls_key", spec.tls_key), ReadSecret("tls_cert", spec.tls_cert)};
  if (!spec.tls_client_ca.empty())
    files.client_ca = ReadSecret("tls_client_ca", spec.tls_client_ca);
  CheckPem(files);
  return files;
}

}  // namespace tensorferry::gateway
