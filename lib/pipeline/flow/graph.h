#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tensorferry::pipeline::flow {

// The stages of a pipeline, numbered from 0, and the edges between them. It has no cycle.
struct Graph {
  static constexpr std::size_t kClient = SIZE_MAX;

  struct Edge {
    std::size_t from = kClient;
    std::size_t to = kClient;
  };

  // Edge i leads into stage i, and the last edge to the client.
  static Graph Linear(std::size_t stages) {
    Graph graph{stages, {}};
    for (std::size_t i = 0; i <= stages; ++i)
      graph.edges.push_back({i == 0 ? kClient : i - 1, i == stages ? kClient : i});
    return graph;
  }

  std::size_t stages = 0;
  std::vector<Edge> edges;
};

}  // namespace tensorferry::pipeline::flow
