#include "passes/partition.h"

#include <ranges>

#include "absl/strings/strip.h"
#include "ir/verifier.h"
#include "ops/ops.h"
#include "ops/view_builder.h"
#include "runtime/bind.h"

namespace detfuse {
namespace {

constexpr int kHost = -1;           // Among the levels that run an operator.
constexpr size_t kNone = SIZE_MAX;  // Among operators.

bool Is(const Node* value, OpKind kind) { return value && value->is(kind); }
bool IsSizes(const Node* value) {
  return value && (value->is(op::kExtents) || value->is(OpKind::kConstant));
}

// An extent that the graph needs to be one number, such as a conv's channels, is made that number.
void AddPins(const std::vector<Condition>& requirements, Bindings& pins) {
  for (const auto& [subject, value, relation, bound] : requirements) {
    if (relation != Condition::Relation::kEquals) continue;
    if (value.symbol() && bound.constant()) pins.emplace(*value.symbol(), *bound.constant());
    if (bound.symbol() && value.constant()) pins.emplace(*bound.symbol(), *value.constant());
  }
}

class Partitioner {
 public:
  Partitioner(const Graph& graph, HostModel& model)
      : graph_(graph), model_(model), tensors_(model.tensors), operators_(model.operators) {}

  // An operator that its part cannot hold goes to the host, which may move the others.
  StatusOr<Partition> Run() && {
    constexpr int kMaxRounds = 16;
    RETURN_IF_ERROR(Connect());
    for (int round = 0; round == 0 || (!faults_.empty() && round < kMaxRounds); ++round) {
      for (const auto& [i, in_part] : std::exchange(faults_, {})) {
        if (in_part) operators_[i].role = Role::kHost;
        repeatable_[i] = false;
      }
      result_.parts.clear();
      for (Part& part : Assign()) {
        if (Extract(part)) result_.parts.push_back(std::move(part));
      }
    }
    std::erase_if(result_.parts, [&](Part& part) { return model_.accept && !model_.accept(part); });
    Place();
    ChooseLayouts();
    return std::move(result_);
  }

 private:
  Status Connect() {
    makers_.assign(tensors_.size(), kNone);
    readers_.resize(tensors_.size());
    for (size_t i = 0; i < operators_.size(); ++i) {
      for (const size_t t : operators_[i].operands) {
        if (t >= tensors_.size())
          return InvalidArgumentError("operator ", i, ": there is no tensor ", t);
        readers_[t].push_back(i);
      }
      for (const size_t t : operators_[i].results) {
        if (t >= tensors_.size() || makers_[t] != kNone || !readers_[t].empty())
          return InvalidArgumentError("operator ", i, ": its result ", t, " is no new tensor");
        makers_[t] = i;
      }
    }
    for (size_t place = 0; const Node& node : graph_.nodes) {
      order_[&node] = place++;
      if (node.counts()) counters_[CountOf(node).symbol] = &node;
    }
    for (size_t i = 0; i < operators_.size(); ++i) {
      Nodes pending = ListOf(operators_[i].results, [&](size_t t) { return tensors_[t].value; });
      while (!pending.empty()) {
        WalkBack(std::exchange(pending, {}), [&](const Node* node) {
          if (!node || node->leaf() || !authors_.try_emplace(node, i).second) return false;
          std::ranges::copy(CountersOf(*node), std::back_inserter(pending));
          return true;
        });
      }
    }
    repeatable_.assign(operators_.size(), true);
    result_.places.resize(operators_.size());
    return {};
  }

  // The other nodes that define the counts in its attributes.
  Nodes CountersOf(const Node& node) const {
    Nodes found;
    if (counters_.empty()) return found;
    for (const std::string& symbol : AttributeSymbols(node)) {
      if (counters_.contains(symbol) && counters_.at(symbol) != &node)
        found.push_back(counters_.at(symbol));
    }
    return found;
  }

  bool IsWeight(size_t t) const {
    return makers_[t] == kNone && Is(tensors_[t].value, OpKind::kConstant);
  }

  // A light operator outside the plans goes where its readers are: with an exclusive host, only if
  // they are all in one place. That host also keeps the sizes that no operator of their part reads,
  // since it mostly needs them itself.
  std::set<int> RunnersOf(size_t i, const Vertex& vertex) const {
    const HostOperator& op = operators_[i];
    std::set<int> readers;
    bool sizes = false;
    for (const size_t t : op.results) {
      for (const size_t reader : readers_[t])
        readers.insert(runners_[reader].begin(), runners_[reader].end());
      if (tensors_[t].wanted && !model_.exclusive) readers.insert(kHost);
      sizes |= IsSizes(tensors_[t].value) && op.role == Role::kLight && !op.measures;
    }
    if (!model_.exclusive && readers.empty() && !op.results.empty()) return {};
    if (vertex.inside && !(model_.exclusive && sizes && !readers.contains(vertex.level)))
      return {vertex.level};
    const bool follows = op.role == Role::kLight && (readers.size() == 1 || !model_.exclusive);
    return follows ? readers : std::set{kHost};
  }

  // The parts, with their operators and outputs.
  std::vector<Part> Assign() {
    std::vector<Vertex> vertices;
    for (const HostOperator& op : operators_) {
      Vertex& vertex = vertices.emplace_back(op.role);
      for (const size_t t : op.operands) {
        if (makers_[t] != kNone) vertex.operands.push_back(makers_[t]);
      }
    }
    AssignLevels(vertices);
    runners_.assign(operators_.size(), {});
    for (size_t i = operators_.size(); i-- > 0;) runners_[i] = RunnersOf(i, vertices[i]);

    std::map<int, Part> parts;
    for (size_t i = 0; i < operators_.size(); ++i) {
      result_.places[i].level = vertices[i].level;
      for (const int level : runners_[i]) {
        if (level == kHost) continue;
        parts[level].level = level;
        parts[level].operators.push_back(i);
        if (!model_.exclusive && !vertices[i].inside) continue;
        const auto elsewhere = [&](size_t k) {
          return runners_[k].size() > runners_[k].count(level);
        };
        for (const size_t t : operators_[i].results) {
          if (tensors_[t].wanted || std::ranges::any_of(readers_[t], elsewhere))
            parts[level].outputs.push_back(t);
        }
      }
    }
    return ListOf(parts, [](auto& entry) { return std::move(entry.second); });
  }

  // What the part's operators read from outside, less what light ones make of the rest. Repeating
  // those shows how the tensors are related, as a pooler's boxes are to their areas. `held` gets
  // the operators that it may repeat, and its own.
  std::vector<size_t> FindGiven(const Part& part, std::vector<bool>& held) const {
    std::vector<size_t> given;
    std::vector<bool> at_hand(tensors_.size());
    for (const size_t i : part.operators) {
      held[i] = true;
      for (const size_t t : operators_[i].operands) {
        if (at_hand[t] || IsWeight(t) || (makers_[t] != kNone && held[makers_[t]])) continue;
        given.push_back(t);
        at_hand[t] = true;
      }
    }
    const auto has = [&](size_t t) {
      return IsWeight(t) ? !tensors_[t].replaceable : at_hand[t] && tensors_[t].value;
    };
    for (size_t i = 0; model_.exclusive && i < part.operators.back(); ++i) {
      const HostOperator& op = operators_[i];
      if (op.role != Role::kLight || !repeatable_[i] || !std::ranges::all_of(op.operands, has))
        continue;
      held[i] = true;
      for (const size_t t : op.results) at_hand[t] = true;
    }
    std::erase_if(given, [&](size_t t) {
      return !tensors_[t].value || (makers_[t] != kNone && held[makers_[t]]);
    });
    return given;
  }

  // One that the part only repeats is not repeated again. Sizes are left without remark.
  bool Blame(const Part& part, size_t i, const std::string& reason) {
    const bool in_part = runners_[i].contains(part.level);
    faults_[i] |= in_part;
    if (in_part) result_.places[i].reason = reason;
    return false;
  }

  // The nodes between what is given and the outputs, in order. They include those whose counts are
  // needed, unless an input tells the count or only the host can.
  std::optional<Nodes> FindNodes(const Part& part, const std::vector<size_t>& given,
                                 const std::vector<bool>& held) {
    NodeSet seen;
    std::set<std::string> told;
    for (const size_t t : given) {
      seen.insert(tensors_[t].value);
      told.merge(SymbolsOf(tensors_[t].value->type.shape));
    }
    Nodes nodes;
    bool whole = true;
    const auto own = [&](const Node* node) {
      return authors_.contains(node) && held[authors_.at(node)];
    };
    const auto need = [&](const Node* node, size_t reader) {
      if (seen.contains(node)) return;
      if (own(node) || Is(node, OpKind::kConstant)) {
        nodes.push_back(*seen.insert(node).first);
      } else {
        whole = Blame(part, reader,
                      node ? "it needs a value that does not reach its part"
                           : "one of its results is not supported");
      }
    };
    for (const size_t t : part.outputs) need(tensors_[t].value, makers_[t]);
    for (size_t k = 0; k < nodes.size(); ++k) {
      const Node& node = *nodes[k];
      for (const Node* operand : node.operands) need(operand, authors_.at(&node));
      for (const Node* counter : CountersOf(node)) {
        if (own(counter) && !told.contains(CountOf(*counter).symbol))
          need(counter, authors_.at(&node));
      }
      if (!node.counts()) continue;
      if (const std::string& reason = operators_[authors_.at(&node)].keeps_count; !reason.empty())
        whole = Blame(part, authors_.at(&node), reason);
    }
    std::ranges::sort(nodes, {}, [&](const Node* node) { return order_.at(node); });
    return whole && CheckBounds(part, nodes) ? std::optional(nodes) : std::nullopt;
  }

  // A host sizes each tensor for the true count, so it takes one whose bound no plan would.
  bool CheckBounds(const Part& part, const Nodes& nodes) {
    Intervals fixed;  // The counts whose bounds are the same in every call.
    const auto is_fixed = [&](const std::string& symbol) { return fixed.contains(symbol); };
    for (const Node* node : nodes) {
      if (node->counts()) {
        const Count count = CountOf(*node);
        if (std::ranges::all_of(SymbolsOf({count.bound}), is_fixed))
          fixed = RangesOf({count}, {}, std::move(fixed));
      }
      if (fixed.empty() || !node->computed()) continue;
      const std::set<std::string> symbols = SymbolsOf(node->type.shape);
      if (symbols.empty() || !std::ranges::all_of(symbols, is_fixed)) continue;
      const int64_t bytes = (Product(node->type.shape) * SizeOf(node->type.dtype)).Most({}, fixed);
      if (bytes > kMaxBoundedBytes) {
        return Blame(
            part, authors_.at(counters_.at(*symbols.begin())),
            Cat("for the most rows that it may give, ", *node, " would take ", bytes, " bytes"));
      }
    }
    return true;
  }

  Status AddInputs(Part& part, std::vector<size_t> given, Extractor& piece) const {
    std::ranges::stable_sort(given, {}, [&](size_t t) {
      return std::pair(IsSizes(tensors_[t].value), piece.HasSolvedLength(*tensors_[t].value));
    });
    for (const size_t t : given) {
      const HostTensor& tensor = tensors_[t];
      const bool known = IsSizes(tensor.value) && piece.Unknown(*tensor.value).empty();
      (known ? part.worked_out : part.inputs).push_back(t);
      if (!known) {
        RETURN_IF_ERROR(piece.AddInput(*tensor.value, tensor.name, tensor.layout));
      } else if (!piece.copies.contains(tensor.value)) {
        RETURN_IF_ERROR(piece.Copy(*tensor.value).status());
      }
    }
    return {};
  }

  // What may be negative or too large for an extent, as any number may, is passed as its symbols.
  static Status AddSizes(Part& part, const Node& node, Extractor& piece) {
    for (const Dim& unknown : piece.Unknown(node)) {
      const Shape sizes = ListOf(SymbolsOf({unknown}), Dim::Symbol);
      const bool fits = unknown.IsKnownNonNegative() && !node.is(op::kExtents);
      for (const Dim& size : fits ? Shape{unknown} : sizes) {
        if (piece.Translate(size)) continue;
        const std::string name = Cat("size.", part.sizes.size());
        const Type empty{DType::kU8, piece.Declare(name, {0, size})};
        RETURN_IF_ERROR(piece.builder.Input(name, empty).status());
        part.sizes.push_back(size);
      }
    }
    return {};
  }

  Status CopyFolded(Part& part, const Node& node, Extractor& piece) const {
    if (!model_.exclusive) RETURN_IF_ERROR(AddSizes(part, node, piece));
    ASSIGN_OR_RETURN(Node * copy, piece.Copy(node));
    if (!node.source.empty()) piece.graph.sources.try_emplace(node.source, node.source);
    if (!copy->is(OpKind::kView) || copy->type.dtype != copy->data().type.dtype) return {};
    piece.builder.set_source(node.source);
    ASSIGN_OR_RETURN(Node * folded, FoldView(piece.builder, *copy));
    if (folded) piece.copies[&node] = folded;
    return {};
  }

  // It keeps the guards that the inputs' extents decide. One that rests on the part's own counts
  // would be decided too late.
  bool AddGuards(Part& part, const Nodes& nodes, Extractor& piece) {
    const Intervals counts = RangesOf(piece.graph.Counts(), {});
    const auto is_count = [&](const std::string& symbol) { return counts.contains(symbol); };
    std::vector<bool> held(operators_.size());
    for (const size_t i : part.operators) held[i] = true;
    bool works_out_sizes = !part.worked_out.empty();
    for (const Node* node : nodes) {
      if (!node->leaf()) held[authors_.at(node)] = true;
      works_out_sizes |= node->is(op::kExtents);
    }
    std::set<std::pair<Condition::Relation, std::string>> known;
    // Why the part cannot keep it, or "".
    const auto add = [&](Condition guard) -> std::string {
      const auto value = piece.Translate(guard.value), bound = piece.Translate(guard.bound);
      if (!value || !bound) return "";
      std::tie(guard.value, guard.bound) = std::pair(*value, *bound);
      if (std::ranges::any_of(SymbolsOf({*value, *bound}), is_count)) {
        return guard.Decide({}, counts) == true
                   ? ""
                   : "the host has its own way with some numbers of rows, which only the data tell";
      }
      const std::optional<bool> holds = guard.Decide();
      if (!holds && known.emplace(guard.relation, Cat(*value - *bound)).second)
        part.guards.push_back(guard);
      return holds == false ? guard.Failure() : "";
    };
    // Sizes that are worked out, and not passed in, rest on the operators before the part.
    bool whole = true;
    for (size_t i = 0; i <= part.operators.back(); ++i) {
      if (!held[i] && !works_out_sizes) continue;
      for (const Condition& guard : operators_[i].guards) {
        if (const std::string reason = add(guard); !reason.empty() && held[i])
          whole = Blame(part, i, reason);
      }
    }
    // The whole graph may have relied on the least value of an extent.
    for (size_t k = 0; model_.exclusive && k < part.inputs.size(); ++k) {
      const HostTensor& tensor = tensors_[part.inputs[k]];
      for (const Dim& extent : tensor.value->type.shape) {
        if (extent.IsKnownNonNegative() && extent.constant_term() > 0) {
          add({Cat("an extent of ", Quoted(tensor.name)), extent, Condition::Relation::kAtLeast,
               extent.constant_term()});
        }
      }
    }
    for (const auto& [symbol, value] : std::views::reverse(piece.graph.definitions)) {
      part.guards.insert(part.guards.begin(), {Cat("the size ", symbol), Dim::Symbol(symbol),
                                               Condition::Relation::kEquals, value});
    }
    return whole;
  }

  bool CheckHidden(const Part& part) {
    std::vector<bool> at_hand(tensors_.size());
    for (const size_t i : part.operators) {
      const HostOperator& op = operators_[i];
      for (const size_t t : op.results) at_hand[t] = true;
      for (size_t k = 0; k + op.hidden < op.operands.size(); ++k) at_hand[op.operands[k]] = true;
    }
    bool whole = true;
    for (const size_t i : part.operators) {
      for (const size_t t : operators_[i].operands) {
        if (!at_hand[t] && !IsWeight(t))
          whole = Blame(part, i, Cat("only a branch reads ", Quoted(tensors_[t].name)));
      }
    }
    return whole;
  }

  // Fills in the rest of the part, or blames operators.
  bool Extract(Part& part) {
    if (!CheckHidden(part)) return false;
    std::vector<bool> held(operators_.size());
    const std::vector<size_t> given = FindGiven(part, held);
    const std::optional<Nodes> nodes = FindNodes(part, given, held);
    for (Bindings pins; nodes;) {
      part.inputs = part.worked_out = {};
      part.sizes = {};
      Extractor piece(graph_, model_.solved, pins);
      const size_t first = part.operators[0];
      if (const Status added = AddInputs(part, given, piece); !added.ok())
        return Blame(part, first, Cat(added.message()));
      bool whole = true;
      for (const Node* node : *nodes) {
        const auto copied = [&](const Node* operand) { return piece.copies.contains(operand); };
        if (!std::ranges::all_of(node->operands, copied) ||
            (!whole && !std::ranges::all_of(CountersOf(*node), copied)))
          continue;
        if (const Status status = CopyFolded(part, *node, piece); !status.ok())
          whole = Blame(part, authors_.at(node), IsSizes(node) ? "" : MessageOf(status, *node));
      }
      if (!whole) return false;
      for (const size_t t : part.outputs)
        piece.graph.outputs.push_back({tensors_[t].name, piece.copies.at(tensors_[t].value)});
      piece.graph.RemoveDeadNodes();
      const StatusOr<std::vector<Condition>> requirements = Verify(piece.graph);
      if (!requirements.ok()) return Blame(part, first, Cat(requirements.status().message()));
      const size_t count = pins.size();
      AddPins(*requirements, pins);
      if (pins.size() > count) continue;
      whole = AddGuards(part, *nodes, piece);
      part.graph = std::move(piece.graph);
      return whole;
    }
    return false;
  }

  static std::string MessageOf(const Status& status, const Node& node) {
    return Cat(absl::StripPrefix(status.message(), Cat(node, ": ")));
  }

  void Place() {
    std::vector<bool> needed(tensors_.size()), provided(tensors_.size());
    for (const Part& part : result_.parts) {
      for (const size_t t : part.inputs) needed[t] = true;
      for (const size_t t : part.outputs) provided[t] = true;
      for (const size_t i : part.operators) result_.places[i].on_host = false;
    }
    for (size_t i = operators_.size(); !model_.exclusive && i-- > 0;) {
      const HostOperator& op = operators_[i];
      const auto lacks = [&](size_t t) {
        return (needed[t] || tensors_[t].wanted) && !provided[t];
      };
      result_.places[i].on_host = op.results.empty() || std::ranges::any_of(op.results, lacks);
      for (const size_t t : op.operands) needed[t] = needed[t] || result_.places[i].on_host;
    }
  }

  void ChooseLayouts() {
    const auto sees_layout = [&](size_t i) {
      return result_.places[i].on_host && !operators_[i].measures;
    };
    for (Part& part : result_.parts) {
      auto input = part.graph.nodes.begin();
      for (const size_t t : part.inputs) input++->type.layout = tensors_[t].layout;
      for (size_t k = 0; k < part.outputs.size(); ++k) {
        HostTensor& tensor = tensors_[part.outputs[k]];
        Node& value = *part.graph.outputs[k].value;
        const bool stays = !tensor.wanted && IsFloat(value.type.dtype) &&
                           std::ranges::none_of(readers_[part.outputs[k]], sees_layout);
        if ((value.computed() || value.is(op::kConcat)) && value.type.rank() == 4 &&
            (stays || tensor.layout == Layout::kChannelsLast))
          tensor.layout = value.type.layout = Layout::kChannelsLast;
      }
    }
  }

  const Graph& graph_;
  const HostModel& model_;
  std::vector<HostTensor>& tensors_;
  std::vector<HostOperator>& operators_;
  std::vector<size_t> makers_;                   // For each tensor.
  std::vector<std::vector<size_t>> readers_;     // For each tensor.
  NodeMap<size_t> authors_, order_;              // The operator that made a node, and its place.
  std::map<std::string, const Node*> counters_;  // By the counts that they define.
  std::vector<std::set<int>> runners_;           // For each operator.
  std::vector<bool> repeatable_;
  std::map<size_t, bool> faults_;  // Of this round: whether the operator is its part's own.
  Partition result_;
};

}  // namespace

void AssignLevels(std::vector<Vertex>& vertices) {
  for (Vertex& vertex : vertices) {
    const bool host = vertex.role == Role::kHost;
    vertex.level = 0;
    for (const size_t i : vertex.operands)
      vertex.level = std::max(vertex.level, vertices[i].level + int{host && vertices[i].inside});
    const bool follows = std::ranges::any_of(vertex.operands, [&](size_t i) {
      return vertices[i].inside && vertices[i].level == vertex.level;
    });
    vertex.inside = !host && (follows || vertex.role == Role::kHeavy);
  }
}

StatusOr<Partition> PartitionGraph(const Graph& graph, HostModel model) {
  return Partitioner(graph, model).Run();
}

}  // namespace detfuse
