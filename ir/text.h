// The text form of a graph, which `docs/ir.md` describes.
#pragma once

#include "base/file.h"
#include "ir/graph.h"
#include "ir/weights.h"

namespace detfuse {

inline constexpr int kTextVersion = 1;

/// Small constants are printed in place; the others go to `weights`.
std::string Print(const Graph& graph, WeightFile& weights);

/// Gives each node a name of its own. A new one follows from the node's op and label, and so,
/// unlike a number, stays the same when other nodes come and go.
void NameNodes(Graph& graph);

std::string Print(const Attribute& value);
/// ` {name=value}` for those that differ from their defaults.
std::string PrintAttributes(const Node& node);

/// `name=value, ...`, without the braces.
StatusOr<Attributes> ParseAttributes(std::string_view text, const OpDef& op);

/// Parses and verifies. `model` is as `ReadFileBeside` takes it, for the text's weight file. The
/// limit is on `constant` and `random`, with which a few words can ask for any amount.
StatusOr<Graph> Parse(std::string_view text, const OpTable& ops, const Path& model = {},
                      int64_t max_inline_bytes = 1 << 30);

}  // namespace detfuse
