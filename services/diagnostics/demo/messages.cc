#include "diagnostics/demo/messages.h"

#include <filesystem>

#include "base/text.h"
#include "diagnostics/common/helpers.h"

namespace tensorferry::diagnostics::demo {
namespace {

struct MessageShape {
  std::string label;
  std::size_t count;
  std::vector<std::int64_t> shape;
};

// What the stages of an 8B model and an image decoder pass on.
std::vector<MessageShape> MessageShapes() {
  return {{"decode step", 1, {1, 4096}},
          {"hidden states", 1, {256, 4096}},
          {"KV cache", 72, {8, 64, 128}},
          {"latents", 1, {16, 32, 256, 256}}};
}

}  // namespace

std::vector<std::string> MessageSource::Labels(const std::vector<std::string>& files) {
  std::vector<std::string> labels;
  if (files.empty()) {
    for (const MessageShape& message : MessageShapes()) labels.push_back(message.label);
  }
  for (const std::string& path : files) {
    labels.push_back(base::Printable(std::filesystem::path(path).filename().native()));
  }
  return labels;
}

void MessageSource::Load(std::size_t index) {
  if (std::exchange(loaded_, index) == index) return;
  if (files_.empty()) {
    const MessageShape message = MessageShapes().at(index);
    generated_ = {RandomTensors(message.count, message.shape, index), message.label};
  } else {
    file_.emplace(files_.at(index));
  }
}

void MessageSource::Verify(const Message& message) const {
  if (file_) file_->CheckUnchanged();
  const std::vector<TensorRef>& sent = contents().tensors;
  if (message.size() != sent.size() || message.meta() != contents().meta) {
    throw Corrupt("a message arrived with other meta, or another number of tensors");
  }
  for (std::size_t i = 0; i < sent.size(); ++i) {
    const TensorRef got = message.at(i).Ref();
    if (got.name != sent[i].name || got.dtype != sent[i].dtype || got.shape != sent[i].shape ||
        formats::TextOf(formats::BytesOf(got)) != formats::TextOf(formats::BytesOf(sent[i]))) {
      throw Corrupt(fmt::format("tensor {} arrived changed via {}", base::Quote(sent[i].name),
                                ToString(message.path())));
    }
  }
}

}  // namespace tensorferry::diagnostics::demo
