#pragma once

#include <map>
#include <string>
#include <vector>

#include "pipeline/spec/fields.h"
#include "pipeline/spec/spec.h"

namespace tensorferry::pipeline {

// Reads how one pipeline's stages are connected. Its errors are ConfigErrors, with the line.
class TopologyReader {
 public:
  // The keys that place a stage in a pipeline. Each list has the key's field, if it is there.
  struct Keys {
    std::vector<Field> from;
    std::vector<Field> when;
    bool join = false;
  };

  explicit TopologyReader(PipelineSpec& pipeline) : pipeline_(pipeline) {}

  void AddStage(const Field& item, const std::string& name, Keys keys);
  void SetReply(const Field& field) { reply_.push_back(field); }
  // Fills the pipeline's graph in. Its signature must have been read.
  void Finish();
  // The stage's item in the file.
  const Field& item(std::size_t stage) const { return items_.at(stage); }

 private:
  std::size_t IndexOf(const Field& name) const;
  std::vector<std::size_t> SourcesOf(std::size_t stage) const;
  void RefuseLaterSource(std::size_t stage,
                         const std::vector<std::vector<std::size_t>>& sources) const;
  void ReadWhen(std::size_t stage, const std::vector<std::size_t>& sources);

  PipelineSpec& pipeline_;
  std::map<std::string, std::size_t> indexes_;
  std::vector<Field> items_;
  std::vector<Keys> keys_;
  std::vector<Field> reply_;
};

}  // namespace tensorferry::pipeline
