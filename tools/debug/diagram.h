// A graph as boxes and arrows.
#pragma once

#include "frontend/onnx/partition.h"
#include "ir/graph.h"
#include "runtime/plan.h"

namespace detfuse {

struct Box {
  enum Look { kPort, kAnchor, kPointwise, kMove, kRefused } look;
  std::vector<std::string> lines;  // The first is its title.
  std::string tip = {};            // All of what the lines cut short.
  std::string link = {};           // The name of a step or a part.
  std::set<int> sources = {};      // Earlier boxes.
};

using Diagram = std::vector<Box>;

/// A box for each op. Constants are left out.
Diagram DiagramOfOps(const Graph& graph);
/// A box for each of the steps that the fused graph became.
Diagram DiagramOfKernels(const Graph& fused, const Plan& plan);
/// A box for each part, and for what the host runs between them. Part i links to `PartName(i)`.
Diagram DiagramOfParts(const OnnxPartition& partition);

inline std::string PartName(size_t index) { return Cat("part", index + 1); }
/// `9 nodes: 5 Conv, 4 Relu`, with the commonest first and at most `shown` of them.
std::string CountOperators(const std::map<std::string, int>& operators, size_t shown);

std::string ToDot(const Diagram& diagram);
/// Laid out in layers, from top to bottom.
std::string ToSvg(const Diagram& diagram);

/// For HTML and SVG, in an element or an attribute.
std::string Escaped(std::string_view text);

inline std::string Counted(size_t count, std::string_view noun) {
  return Cat(count, " ", noun, count == 1 ? "" : "s");
}

inline constexpr Named<Box::Look> kFills[] = {{Box::kPort, "#ffffff"},
                                              {Box::kAnchor, "#cfe3fb"},
                                              {Box::kPointwise, "#d8f0d5"},
                                              {Box::kMove, "#ececec"},
                                              {Box::kRefused, "#ffdcd9"}};

}  // namespace detfuse
