#include "gateway/http/routes.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <regex>

#include "base/text.h"
#include "gateway/http/json_request.h"
#include "gateway/http/json_response.h"
#include "gateway/models.h"
#include "gateway/open_inference.h"

namespace tensorferry::gateway {
namespace {

constexpr std::uint64_t kLargestOtherBody = 16 * kKiB;
constexpr std::size_t kLongestPath = kKiB;

class HttpInference final : public UnaryInference {
 public:
  HttpInference(GatewayState& gateway, const std::shared_ptr<HttpCall>& call, std::string model,
                std::string version)
      : UnaryInference(gateway, call),
        http_(*call),
        model_(std::move(model)),
        version_(std::move(version)) {}

 private:
  void Begin() override {
    Admit();
    http_.CheckBodySize();
    ReadRequest();
  }

  Contents Decode(grpc::ByteBuffer& message, inference::ModelInferRequest& request,
                  bool /*is_admitted*/) override {
    const auto body = std::make_shared<JsonRequest>(message, http_.request().json_length);
    ChargeForParse(body->ParsedSize());
    forms_ = body->Parse(request);
    request.set_model_name(model_);
    request.set_model_version(version_);
    return {body, &body->contents()};
  }

  void Respond(std::vector<Tensor> outputs) override {
    const auto response =
        std::make_shared<JsonResponse>(request().Gather(std::move(outputs)), forms_);
    const std::uint64_t bytes = response->MostJsonBytes();
    ChargeForParse(bytes);
    Work(
        bytes, [response] { response->Encode(); },
        [this, response] {
          if (response->json_length()) http_.SetJsonLength(*response->json_length());
          call().Write(response->body());
          End(std::nullopt);
        });
  }

  HttpCall& http_;
  const std::string model_;
  const std::string version_;
  OutputForms forms_;
};

void Answer(Call& call, const nlohmann::json& body) {
  call.Write(RawResponse(body.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)));
  call.End(grpc::Status::OK);
}

void AnswerReady(HttpCall& call, nlohmann::json body) {
  if (body["ready"] == false) call.SetStatus(MHD_HTTP_SERVICE_UNAVAILABLE);
  Answer(call, body);
}

void AnswerIndex(GatewayState& gateway, HttpCall& call) {
  call.LimitBody(kLargestOtherBody, base::FormatBytes(kLargestOtherBody));
  call.CheckBodySize();
  call.Read([&](grpc::ByteBuffer* body) {
    const bool only_ready = JsonRequest(*body, "").Flag("ready");
    Answer(call, ToJson(RepositoryIndexOf(gateway, only_ready))["models"]);
  });
}

// False if a model has no such path.
bool ServeModel(GatewayState& gateway, const std::shared_ptr<HttpCall>& call,
                const std::string& name, const std::string& version, const std::string& action) {
  if (action == "POST /infer") {
    const std::uint64_t limit = gateway.spec.gateway.max_message;
    call->LimitBody(
        limit, fmt::format("gateway.max_message ({}). {}", base::FormatBytes(limit), kUseChunks));
    std::make_shared<HttpInference>(gateway, call, name, version)->Run();
    return true;
  }
  gateway.Authenticate(call->headers().authorization);
  if (action == "GET ") {
    Answer(*call, ToJson(ModelMetadataOf(gateway, name, version)));
  } else if (action == "GET /ready") {
    gateway.Find(name);
    CheckModelVersion(version);
    AnswerReady(*call, {{"name", name}, {"ready", IsModelReady(gateway, name, version)}});
  } else if (action == "GET /config") {
    Answer(*call, ToJson(ModelConfigOf(gateway, name, version)));
  } else if (action == "GET /stats") {
    Answer(*call, ToJson(ModelStatisticsOf(gateway, name, version)));
  } else {
    return false;
  }
  return true;
}

}  // namespace

void ServeHttp(GatewayState& gateway, const std::shared_ptr<HttpCall>& call) {
  static const std::regex kModelPath("/v2/models/([^/]+)(?:/versions/([^/]+))?(/.*)?");
  const HttpCall::Request& request = call->request();
  std::string path = request.path.substr(0, kLongestPath);
  if (path.size() > 1 && path.ends_with('/')) path.pop_back();
  const std::string line = request.method + ' ' + path;
  if (line == "GET /v2/health/live") return Answer(*call, {{"live", true}});
  if (line == "GET /v2/health/ready")
    return AnswerReady(*call, {{"ready", IsServerReady(gateway)}});
  if (!request.content_encoding.empty() && request.content_encoding != "identity") {
    call->SetStatus(MHD_HTTP_UNSUPPORTED_MEDIA_TYPE);
    throw NotOffered("Content-Encoding: " + request.content_encoding);
  }
  // As in Triton, this path is not that of a model named "stats".
  const bool is_for_all = line == "GET /v2/models/stats";
  if (std::smatch parts;
      !is_for_all && std::regex_match(path, parts, kModelPath) &&
      ServeModel(gateway, call, parts[1], parts[2], request.method + ' ' + parts[3].str())) {
    return;
  }
  gateway.Authenticate(call->headers().authorization);
  if (line == "GET /v2") return Answer(*call, ToJson(ServerMetadataOf()));
  if (is_for_all) return Answer(*call, ToJson(ModelStatisticsOf(gateway, "", "")));
  if (line == "POST /v2/repository/index") return AnswerIndex(gateway, *call);
  if (!path.starts_with("/v2/"))
    throw Failure(Code::kNotFound, "the gateway's paths begin with /v2");
  throw NotOffered(line);
}

}  // namespace tensorferry::gateway
