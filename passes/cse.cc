#include <map>
#include <tuple>

#include "ir/text.h"
#include "passes/analysis/rewrite.h"
#include "passes/passes.h"

namespace detfuse {
namespace {

// Small constants are equal when their bits are; large ones when they share memory.
std::string Identity(const Tensor& value) {
  constexpr int kMaxCompared = 1024;
  if (value.size() <= kMaxCompared) {
    if (const StatusOr<std::string> bytes = ToBytes(value); bytes.ok()) return *bytes;
  }
  return Cat(reinterpret_cast<uintptr_t>(value.data), Bracketed(value.strides));
}

}  // namespace

Status EliminateCommonSubexpressions(Graph& graph, PassContext& context) {
  using Key =
      std::tuple<const OpDef*, std::vector<Node*>, std::string, std::string, std::string, bool>;
  std::map<Key, Node*> seen;
  return RewriteEach(graph, [&](Builder&, Node& node) -> Node* {
    if (node.is(OpKind::kInput)) return nullptr;
    const auto [first, fresh] =
        seen.try_emplace({node.op, node.operands, PrintAttributes(node), ToString(node.type),
                          node.is(OpKind::kConstant) ? Identity(node.value) : "",
                          !node.leaf() && context.choices.KeepsFp32(node)},
                         &node);
    return !fresh && context.MayRewrite("cse", {first->second, &node}) ? first->second : nullptr;
  });
}

}  // namespace detfuse
