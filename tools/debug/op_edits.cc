// The edits that remove ops.
#include <ranges>

#include "frontend/options.h"
#include "ir/verifier.h"
#include "ops/interpreter.h"
#include "passes/analysis/rewrite.h"
#include "tools/debug/edits.h"

namespace detfuse {
namespace {

Nodes OpsOf(const Graph& model) {
  Nodes ops = model.AllNodes();
  std::erase_if(ops, std::mem_fn(&Node::leaf));
  return ops;
}

void AddOutput(Graph& model, Node* value) {
  if (value->leaf() || Contains(model.outputs, value, &Output::value)) return;
  std::string name = value->name;
  while (Contains(model.outputs, name, &Output::name)) name += "_";
  model.outputs.push_back({name, value});
}

// The values of these nodes, if the case has inputs.
StatusOr<NamedTensors> ValuesOf(const Case& subject, const std::vector<std::string>& names) {
  NamedTensors values;
  if (!subject.inputs) return values;
  Graph part = subject.model.Clone();
  part.outputs.clear();
  for (const std::string& name : names) part.outputs.push_back({name, &NodeNamed(part, name)});
  part.RemoveDeadNodes();
  ASSIGN_OR_RETURN(const std::vector<Tensor> inputs, subject.OrderedInputs());
  ASSIGN_OR_RETURN(const Results results, Interpret(part, inputs, subject.flags.options.threads));
  for (size_t i = 0; i < names.size(); ++i) {
    ASSIGN_OR_RETURN(values[names[i]], Convert(results.outputs[i], results.outputs[i].dtype));
  }
  return values;
}

Status MakeInputs(Case& subject, std::vector<std::string> names) {
  Graph& model = subject.model;
  std::erase_if(model.outputs,
                [&](const Output& output) { return Contains(names, output.value->name); });
  if (model.outputs.empty() || names.empty()) return InvalidArgumentError("nothing would be left");
  ASSIGN_OR_RETURN(NamedTensors values, ValuesOf(subject, names));
  for (const std::string& name : names) subject.flags.strides.erase(name);
  if (subject.inputs) subject.inputs->merge(values);
  return ApplyLoadOptions(model, {.from = std::move(names)});
}

Status MakeConstant(Case& subject, const std::string& name) {
  Node& node = NodeNamed(subject.model, name);
  if (!subject.inputs || !IsConstant(node.type.shape))
    return InvalidArgumentError("its value is not fixed");
  ASSIGN_OR_RETURN(const NamedTensors values, ValuesOf(subject, {name}));
  node = {.op = &ConstantOp(), .type = node.type, .name = name, .value = values.at(name)};
  return {};
}

// Its users take one of its operands.
Status Bypass(Case& subject, const std::string& name, size_t operand) {
  Node& node = NodeNamed(subject.model, name);
  return RewriteEach(subject.model, [&](Builder&, const Node& at) {
    return &at == &node ? node.operands[operand] : nullptr;
  });
}

}  // namespace

Status Resolve(Case& subject) {
  Graph& model = subject.model;
  model.RemoveDeadNodes();
  const NodeMap<int> uses = model.CountUses();
  std::set<std::string> needed;  // The symbols that only an unused input may bind.
  for (const Node& node : model.nodes) needed.merge(AttributeSymbols(node));
  const auto binds = [&](const Node& input) {
    const auto takes = [&](const Dim& extent) {
      return needed.erase(extent.symbol().value_or("")) > 0;
    };
    return std::ranges::count_if(input.type.shape, takes) > 0;
  };
  for (const Node& node : model.nodes) {
    if (node.is(OpKind::kInput) && uses.at(&node) > 0) binds(node);
  }
  model.nodes.remove_if([&](const Node& node) { return uses.at(&node) == 0 && !binds(node); });
  for (Node& node : model.nodes) {
    if (node.is(OpKind::kView) && !node.is(op::kConcat)) node.type.dtype = node.data().type.dtype;
    ASSIGN_OR_RETURN(node.type.shape, InferShape(node));
  }
  const std::vector<Port> inputs = model.InputPorts(), outputs = model.OutputPorts();
  const auto unread = [&](const auto& entry) {
    return !Contains(inputs, entry.first, &Port::name);
  };
  if (subject.inputs) std::erase_if(*subject.inputs, unread);
  std::erase_if(subject.flags.strides, [&](const auto& entry) {
    return unread(entry) && !Contains(outputs, entry.first, &Port::name);
  });
  RETURN_IF_ERROR(Verify(model).status());
  // What was ruled out at a node goes with it.
  CompileOptions& options = subject.flags.options;
  const auto dangles = [&](const PassOptions& one) { return !Choices::Resolve(model, one).ok(); };
  std::erase_if(options.exclude,
                [&](const std::string& label) { return dangles({.exclude = {label}}); });
  std::erase_if(options.keep_fp32,
                [&](const std::string& label) { return dangles({.keep_fp32 = {label}}); });
  std::erase_if(options.disable,
                [&](const std::string& entry) { return dangles({.disable = {entry}}); });
  return CheckPlacements(subject.flags.strides, inputs, outputs);
}

Status DropLastOps(int count, Case& subject) {
  Graph& model = subject.model;
  const Nodes ops = OpsOf(model);
  if (count >= std::ssize(ops)) return InvalidArgumentError("nothing would be left");
  const NodeSet dropped(ops.end() - count, ops.end());
  std::erase_if(model.outputs,
                [&](const Output& output) { return dropped.contains(output.value); });
  for (const Node* op : std::views::drop(ops, ops.size() - count)) {
    for (Node* operand : op->operands) {
      if (!dropped.contains(operand)) AddOutput(model, operand);
    }
  }
  return {};
}

Status DropFirstOps(int count, Case& subject) {
  const Nodes ops = OpsOf(subject.model);
  if (count >= std::ssize(ops)) return InvalidArgumentError("nothing would be left");
  NodeSet dropped(ops.begin(), ops.begin() + count);
  std::erase_if(subject.model.outputs,
                [&](const Output& output) { return dropped.contains(output.value); });
  std::vector<std::string> crossing;
  for (const Node* op : std::views::drop(ops, count)) {
    for (const Node* operand : op->operands) {
      if (dropped.erase(operand) > 0) crossing.push_back(operand->name);
    }
  }
  return crossing.empty() ? Status() : MakeInputs(subject, crossing);
}

Edits OutputEdits(const Case& subject) {
  Edits edits;
  const size_t count = subject.model.outputs.size();
  for (size_t kept = count / 2; kept > 0; kept /= 2) {
    for (size_t first = 0; first < count; first += kept) {
      edits.emplace_back([=](Case& edited) {
        std::vector<Output>& outputs = edited.model.outputs;
        outputs.erase(outputs.begin() + first, outputs.begin() + std::min(first + kept, count));
        return Status();
      });
    }
  }
  return edits;
}

Edits OpEdits(const Case& subject) {
  Edits edits;
  for (const Node& node : std::views::reverse(subject.model.nodes)) {
    if (node.leaf()) continue;
    const std::string& name = node.name;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const Type& type = node.operands[i]->type;
      if (node.operands[i]->is(OpKind::kConstant) || type.rank() != node.type.rank()) continue;
      edits.emplace_back([=](Case& edited) { return Bypass(edited, name, i); });
    }
    edits.emplace_back([=](Case& edited) { return MakeInputs(edited, {name}); });
    edits.emplace_back([=](Case& edited) { return MakeConstant(edited, name); });
    for (size_t i = 0; node.is(op::kConcat) && node.operands.size() > 2 && i < node.operands.size();
         ++i) {
      edits.emplace_back([=](Case& edited) {
        std::vector<Node*>& pieces = NodeNamed(edited.model, name).operands;
        pieces.erase(pieces.begin() + i);
        return Status();
      });
    }
  }
  return edits;
}

}  // namespace detfuse
