#include "gateway/models.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"

namespace tensorferry::gateway {
namespace {

constexpr const char* kPlatform = "tensorferry_pipeline";

const pipeline::PipelineSpec& FindModel(const GatewayState& gateway, const std::string& name,
                                        const std::string& version) {
  const pipeline::PipelineSpec& found = gateway.Find(name);
  CheckModelVersion(version);
  return found;
}

// The protocol cannot say that a tensor may have any rank. Any shape would be false, so here and in
// the config it is left out.
void DescribeTensors(
    const pipeline::Signature& signature,
    google::protobuf::RepeatedPtrField<inference::ModelMetadataResponse::TensorMetadata>& out) {
  for (const pipeline::TensorSpec& tensor : signature.tensors) {
    if (!tensor.shape) continue;
    auto& entry = *out.Add();
    const std::string_view datatype = pipeline::InferenceName(tensor.dtype);
    entry.set_name(base::Printable(tensor.name));
    entry.set_datatype(datatype.empty() ? ToString(tensor.dtype) : std::string(datatype));
    entry.mutable_shape()->Add(tensor.shape->begin(), tensor.shape->end());
  }
}

template <typename Entry>
void ConfigureTensors(const pipeline::Signature& signature,
                      google::protobuf::RepeatedPtrField<Entry>& out) {
  for (const pipeline::TensorSpec& tensor : signature.tensors) {
    if (!tensor.shape) continue;
    Entry& entry = *out.Add();
    inference::DataType type =
        tensor.dtype == kStrings ? inference::TYPE_STRING : inference::TYPE_INVALID;
    inference::DataType_Parse(fmt::format("TYPE_{}", pipeline::InferenceName(tensor.dtype)), &type);
    entry.set_name(base::Printable(tensor.name));
    entry.set_data_type(type);
    entry.mutable_dims()->Add(tensor.shape->begin(), tensor.shape->end());
    if constexpr (std::is_same_v<Entry, inference::ModelInput>) entry.set_optional(tensor.optional);
  }
}

}  // namespace

void CheckModelVersion(const std::string& version) {
  if (version.empty() || version == kModelVersion) return;
  throw Failure(Code::kNotFound, fmt::format("a pipeline has only version {}, and not {}",
                                             kModelVersion, base::Quote(version)));
}

Failure NotOffered(const std::string& what) {
  return {Code::kUnimplemented,
          fmt::format("the gateway does not offer {}. docs/gateway.md lists its extensions",
                      base::Quote(what))};
}

bool IsServerReady(const GatewayState& gateway) {
  return std::ranges::all_of(gateway.spec.pipelines,
                             [&](const auto& one) { return gateway.IsReady(one); });
}

bool IsModelReady(const GatewayState& gateway, const std::string& name,
                  const std::string& version) {
  const pipeline::PipelineSpec* found = gateway.spec.FindPipeline(name);
  return found != nullptr && (version.empty() || version == kModelVersion) &&
         gateway.IsReady(*found);
}

inference::ServerMetadataResponse ServerMetadataOf() {
  inference::ServerMetadataResponse response;
  response.set_name("tensorferry");
  response.set_version(TENSORFERRY_VERSION);
  for (const char* extension : {"binary_tensor_data", "model_configuration", "parameters",
                                "schedule_policy", "sequence", "statistics"})
    response.add_extensions(extension);
  return response;
}

inference::ModelMetadataResponse ModelMetadataOf(const GatewayState& gateway,
                                                 const std::string& name,
                                                 const std::string& version) {
  const pipeline::PipelineSpec& found = FindModel(gateway, name, version);
  inference::ModelMetadataResponse response;
  response.set_name(found.name);
  response.add_versions(kModelVersion);
  response.set_platform(kPlatform);
  DescribeTensors(found.inputs, *response.mutable_inputs());
  DescribeTensors(found.outputs, *response.mutable_outputs());
  return response;
}

inference::ModelConfig ModelConfigOf(const GatewayState& gateway, const std::string& name,
                                     const std::string& version) {
  const pipeline::PipelineSpec& found = FindModel(gateway, name, version);
  inference::ModelConfig config;
  config.set_name(found.name);
  config.set_platform(kPlatform);
  config.mutable_model_transaction_policy()->set_decoupled(found.decoupled);
  ConfigureTensors(found.inputs, *config.mutable_input());
  ConfigureTensors(found.outputs, *config.mutable_output());
  return config;
}

inference::ModelStatisticsResponse ModelStatisticsOf(const GatewayState& gateway,
                                                     const std::string& name,
                                                     const std::string& version) {
  if (!name.empty()) FindModel(gateway, name, version);
  inference::ModelStatisticsResponse response;
  for (const pipeline::PipelineSpec& one : gateway.spec.pipelines) {
    if (!name.empty() && one.name != name) continue;
    inference::ModelStatistics& model = *response.add_model_stats() =
        gateway.statistics.Of(one.name);
    model.set_name(one.name);
    model.set_version(kModelVersion);
  }
  return response;
}

inference::RepositoryIndexResponse RepositoryIndexOf(const GatewayState& gateway, bool only_ready) {
  inference::RepositoryIndexResponse response;
  for (const pipeline::PipelineSpec& one : gateway.spec.pipelines) {
    const bool is_ready = gateway.IsReady(one);
    if (only_ready && !is_ready) continue;
    auto& model = *response.add_models();
    model.set_name(one.name);
    model.set_version(kModelVersion);
    model.set_state(is_ready ? "READY" : "UNAVAILABLE");
    if (!is_ready)
      model.set_reason(gateway.is_draining ? "the gateway is stopping"
                                           : "a stage has no ready replica");
  }
  return response;
}

}  // namespace tensorferry::gateway
