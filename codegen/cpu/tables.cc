#include "codegen/cpu/tables.h"

#include "codegen/cpu/math.h"
#include "ops/interpreter.h"

namespace detfuse::cpu {
namespace {

constexpr int kEntries = 256;

// It looks as far back as the stage goes, so that a node has one table however that is cut.
std::optional<Use> IndexOf(const Node& node, NodeMap<std::optional<Use>>& known) {
  if (!node.is(OpKind::kPointwise) || !node.op->per_channel.empty()) return std::nullopt;
  if (known.contains(&node)) return known.at(&node);
  std::optional<Use> index;
  for (int i = 0; i < std::ssize(node.operands); ++i) {
    const Node& operand = *node.operands[i];
    if (IsLiteral(operand)) continue;
    std::optional<Use> own = operand.stage == node.stage ? IndexOf(operand, known) : std::nullopt;
    if (!own && IsByte(operand.type.dtype)) own = Use{&node, i};
    if (!own || (index && index->value() != own->value())) return known[&node] = std::nullopt;
    index = own;
  }
  return known[&node] = index;
}

// What a table needs of a node, since the graph is gone by the time that it is filled.
struct Link {
  const OpDef* op;
  DType dtype;
  std::vector<int> operands;
  Tensor literal;
};

int AddLinks(const Node& node, std::vector<Link>& chain, NodeMap<int>& positions) {
  if (positions.contains(&node)) return positions.at(&node);
  auto operands = ListOf(node.operands,
                         [&](const Node* operand) { return AddLinks(*operand, chain, positions); });
  chain.push_back({node.op, node.type.dtype, std::move(operands), node.value});
  return positions[&node] = chain.size() - 1;
}

// The first link is the index. Entry i is for the index whose byte is i.
void Fill(const std::vector<Link>& chain, std::byte* to) {
  std::array<uint8_t, kEntries> bytes{};
  std::iota(bytes.begin(), bytes.end(), 0);
  std::vector<Node> nodes(chain.size());
  for (size_t i = 0; i < chain.size(); ++i) {
    const Link& link = chain[i];
    Node& node = nodes[i];
    node = {link.op,
            ListOf(link.operands, [&](int at) { return &nodes[at]; }),
            {},
            {link.dtype, {kEntries}}};
    node.value =
        i == 0 ? Tensor{link.dtype, {kEntries}, {1}, reinterpret_cast<std::byte*>(bytes.data())}
        : link.operands.empty() ? Tensor{link.dtype, {kEntries}, {0}, link.literal.data}
                                : EvaluateOn(node, ListOf(node.operands, &Node::value)).value();
  }
  std::copy_n(nodes.back().value.data, kEntries, to);
}

// AVX-512: two permutations find the word that holds each entry, and a rotation finds its byte.
Value ByPermutations(Code& code, const Value& table, const Value& at) {
  const int lanes = code.lanes;
  const auto half = [&](int first) {
    return code.Call("i32", lanes, "x86.avx512.vpermi2var.d.512",
                     {Load(table + first, lanes), at >> 2, Load(table + (first + lanes), lanes)});
  };
  const Value words = Select(at < kEntries / 2, half(0), half(2 * lanes));
  return code.Call("i32", lanes, "fshr.v16i32", {words, words, at << 3});
}

}  // namespace

NodeMap<Use> FindTables(const Section& section) {
  NodeMap<Use> tables;
  NodeMap<std::optional<Use>> known;
  for (const Node* node : section.nodes) {
    if (!node->is(op::kQuantize) || !IsByte(node->type.dtype)) continue;
    const std::optional<Use> index = IndexOf(*node, known);
    if (index && Contains(section.nodes, index->user)) tables.emplace(node, *index);
  }
  return tables;
}

Value LookUp(Code& code, const Node& quantize, const Node& index, const Value& wide) {
  const int lanes = code.lanes;
  std::vector<Link> chain = {{index.op, index.type.dtype, {}, {}}};
  NodeMap<int> positions = {{&index, 0}};
  AddLinks(quantize, chain, positions);
  const Value address = code.Size(code.allocator.constants(
      quantize, "table", kEntries / 4,
      [chain = std::move(chain)](std::byte* to, int) { Fill(chain, to); }));
  Value at = Cast("trunc", code.Typed(wide, "i64", lanes), "i32");
  if (index.type.dtype == DType::kI8) at = at & (kEntries - 1);
  // On AVX2, eight plain loads measure faster than a gather or than shuffles.
  const Value entries = lanes == 16 ? ByPermutations(code, code.Pointer(address, "i32"), at)
                                    : Load(code.Pointer(address, "i8") + at, lanes);
  return Widen(Cast("trunc", entries, "i8"), quantize.type.dtype);
}

}  // namespace detfuse::cpu
