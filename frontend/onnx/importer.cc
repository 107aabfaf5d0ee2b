#include "frontend/onnx/importer.h"

#include <algorithm>
#include <ranges>

#include "frontend/onnx/pasting.h"
#include "ir/verifier.h"
#include "ops/ops.h"

namespace detfuse {

// As ONNX Runtime does on the CPU, where it also drops a cast to 16 bits that only leads to
// arithmetic. One that is cast back is there to round.
void AllowExcessPrecision(Graph& graph) {
  graph.excess_precision = std::ranges::any_of(graph.nodes, &Node::narrow);
  NodeSet rounds;
  for (Node& node : std::views::reverse(graph.nodes)) {
    if (node.is(op::kCast) && node.narrow() && node.data().type.dtype == DType::kF32 &&
        !node.data().is(OpKind::kConstant) && !rounds.contains(&node))
      node.op = &Op(op::kCopy);
    if (node.is(op::kCast) || (node.is(OpKind::kView) && rounds.contains(&node)))
      rounds.insert(node.operands.begin(), node.operands.end());
  }
}

Importer::Importer(const OnnxFile& file, const LoadOptions& options, bool for_partition)
    : file_(file),
      options_(options),
      state_{file.opset, for_partition, Builder(graph_), {file.path, options.files}} {
  for (const auto& [name, shape] : options.shapes) {
    for (const Dim& extent : shape) {
      if (const auto symbol = extent.symbol()) Symbol(*symbol);
    }
  }
  const onnx::GraphProto& proto = *file.model.graph;
  if (!proto.name.empty()) graph_.name = proto.name;
  for (const auto& tensor : proto.initializer) initializers_[tensor.name] = &tensor;
  for (const auto* infos : {&proto.input, &proto.value_info, &proto.output}) {
    for (const auto& info : *infos) declared_.try_emplace(info.name, &info);
  }
}

Dim Importer::Symbol(const std::string& name) {
  if (!symbols_.contains(name)) symbols_[name] = state_.NewSymbol(name);
  return symbols_[name];
}

StatusOr<Type> Importer::DeclaredType(const onnx::ValueInfoProto& info) {
  // What exporters write for an extent that has no name, and so equals no other.
  static const std::set<std::string> kAnyExtent = {"", "?", "*", "-1", "None"};
  if (!info.type || !info.type->tensor_type) return InvalidArgumentError("it is not a tensor");
  const onnx::TensorTypeProto& proto = *info.type->tensor_type;
  Type type;
  ASSIGN_OR_RETURN(type.dtype, ImportDType(proto.elem_type));
  for (const auto& dim : proto.shape.value_or(onnx::TensorShapeProto()).dim) {
    const bool named = !kAnyExtent.contains(dim.dim_param);
    type.shape.push_back(dim.dim_value >= 0 ? dim.dim_value
                         : named            ? Symbol(dim.dim_param)
                                            : state_.NewSymbol(Cat(info.name, "_", type.rank())));
  }
  return type;
}

// From the most trusted source on: the caller's shape, inference, the file, and a sample.
StatusOr<Type> Importer::InputType(const std::string& name, const Node* inferred) {
  const auto declared = declared_.find(name);
  const bool has_type = declared != declared_.end() && declared->second->type;
  bool has_shape = true;
  Type type;
  if (inferred) {
    type = {inferred->type.dtype};
    for (const Dim& extent : inferred->type.shape) {
      // What was an expression of other extents is now one of its own.
      if (!extent.constant() && !extent.symbol() && !symbols_.contains(Cat(extent)))
        symbols_[Cat(extent)] = state_.NewSymbol(Cat(name, "_", type.rank()));
      type.shape.push_back(extent.constant() ? extent : Symbol(Cat(extent)));
    }
  } else if (has_type && declared->second->has_shape()) {
    ASSIGN_OR_RETURN(type, DeclaredType(*declared->second));
  } else {
    has_shape = options_.samples.contains(name);
    if (has_shape) type = options_.samples.at(name);
    if (has_type) {
      ASSIGN_OR_RETURN(const Type shapeless, DeclaredType(*declared->second));
      type.dtype = shapeless.dtype;
    }
  }
  if (options_.shapes.contains(name)) return Type{type.dtype, options_.shapes.at(name)};
  if (!has_shape)
    return InvalidArgumentError("the file does not tell its rank; give it with --shape or --input");
  return type;
}

Status Importer::AddInput(const std::string& name, const Node* inferred,
                          ExtentTranslator& translator) {
  const StatusOr<Type> type = Annotate(InputType(name, inferred), Cat("input ", Quoted(name)));
  const StatusOr<Node*> input = type.ok() ? state_.builder.Input(name, *type) : type.status();
  if (!input.ok()) {
    lost_.insert(name);
    return input.status();
  }
  values_[name] = *input;
  if (inferred) translator.Learn(inferred->type.shape, type->shape);
  return {};
}

StatusOr<Node*> Importer::Lookup(const std::string& name) {
  if (const auto found = values_.find(name); found != values_.end()) return found->second;
  const auto initializer = initializers_.find(name);
  if (initializer == initializers_.end()) {
    return InvalidArgumentError(Quoted(name),
                                " is no input, dense initializer or result of an earlier node");
  }
  ASSIGN_OR_RETURN(Node * constant, Annotate(state_.Constant(*initializer->second, name),
                                             Cat("initializer ", Quoted(name))));
  return values_[name] = constant;
}

StatusOr<Node*> Importer::Find(const std::string& name) {
  ASSIGN_OR_RETURN(Node * value, Lookup(name));
  if (state_.doubles.Holds(value)) return Annotate(Doubles::Refusal(), Quoted(name));
  return value;
}

// A branch's names hide those outside it, and end with it.
auto Importer::InScopeOf(const onnx::GraphProto& branch, const auto& work) {
  auto outer = std::tuple(values_, lost_, initializers_, nested_);
  nested_ = true;
  for (const auto& tensor : branch.initializer) {
    initializers_[tensor.name] = &tensor;
    values_.erase(tensor.name);
    lost_.erase(tensor.name);
  }
  auto result = work();
  std::tie(values_, lost_, initializers_, nested_) = std::move(outer);
  return result;
}

Nodes Importer::NodesFrom(size_t position) const {
  const auto first = std::prev(graph_.nodes.end(), graph_.nodes.size() - position);
  return ListOf(std::ranges::subrange(first, graph_.nodes.end()),
                [](const Node& node) { return &node; });
}

StatusOr<Branch> Importer::AddBranch(const onnx::NodeProto& branching, const std::string& name) {
  const auto branch = std::ranges::find(branching.attribute, name, &onnx::AttributeProto::name);
  if (branch == branching.attribute.end()) return InvalidArgumentError("it lacks a branch");
  const size_t before = graph_.nodes.size();
  return InScopeOf(branch->g, [&]() -> StatusOr<Branch> {
    for (const onnx::NodeProto& node : branch->g.node) {
      if (!AllOnnxRules().contains(OperatorOf(node)))
        return InvalidArgumentError(Describe(node), " is not supported");
      RETURN_IF_ERROR(Add(node));
    }
    ASSIGN_OR_RETURN(auto results,
                     TryListOf(branch->g.output, [&](const auto& it) { return Lookup(it.name); }));
    return Branch{NodesFrom(before), std::move(results)};
  });
}

// The branch that an `If` takes becomes part of the graph.
StatusOr<std::vector<Node*>> Importer::Inline(const onnx::NodeProto& branching,
                                              const std::vector<Node*>& inputs) {
  if (inputs.size() != 1 || !inputs[0]) return InvalidArgumentError("it needs one condition");
  const std::optional<Shape> condition = KnownElements(*inputs[0]);
  if (condition && condition->size() == 1 && IsConstant(*condition)) {
    ASSIGN_OR_RETURN(const Branch taken,
                     AddBranch(branching, condition->front() != 0 ? "then_branch" : "else_branch"));
    return taken.results;
  }
  const auto merge = [&]() -> StatusOr<std::vector<Node*>> {
    ASSIGN_OR_RETURN(const Branch then, AddBranch(branching, "then_branch"));
    ASSIGN_OR_RETURN(const Branch otherwise, AddBranch(branching, "else_branch"));
    state_.builder.set_source(NameOf(branching));
    return MergeBranches(state_, inputs[0], then, otherwise);
  };
  return Annotate(merge(), "its condition is known only at run time");
}

Status Importer::Add(const onnx::NodeProto& proto) {
  const auto look_up = [&](const std::string& name) {
    return name.empty() ? nullptr : Lookup(name);
  };
  ASSIGN_OR_RETURN(const std::vector<Node*> inputs, TryListOf(proto.input, look_up));
  ++file_.imported;
  state_.builder.set_source(NameOf(proto));
  graph_.sources.try_emplace(NameOf(proto), NameOf(proto));
  const auto build = [&]() -> StatusOr<std::vector<Node*>> {
    if (OperatorOf(proto) == "If") return Inline(proto, inputs);
    if (OperatorOf(proto) != "Loop") return ImportNode(proto, inputs, state_);
    ASSIGN_OR_RETURN(Node * pasted, ImportPasting({proto, inputs, state_},
                                                  std::bind_front(&Importer::Find, this)));
    return std::vector{pasted};
  };
  ASSIGN_OR_RETURN(const std::vector<Node*> results, build());
  for (int i = 0; i < std::ssize(proto.output); ++i) {
    const std::string& name = proto.output[i];
    if (name.empty() || (!nested_ && cut_at_.contains(name))) continue;
    if (!nested_ && (initializers_.contains(name) || values_.contains(name)))
      return InvalidArgumentError(Quoted(name), " is defined twice");
    if (nested_) lost_.erase(name);
    if (i >= std::ssize(results)) {
      values_[name] = InvalidArgumentError(Quoted(name), " comes from ", Describe(proto),
                                           ", of which only the first output is supported");
      continue;
    }
    values_[name] = results[i];
    state_.extents.Learn(results[i]->type.shape);
  }
  return {};
}

// What the branches of an `If` have in common. It leaves no failure behind.
std::vector<Type> Importer::TypesOfBranches(const onnx::NodeProto& branching) {
  const auto types_of = [&](const onnx::GraphProto& branch) {
    return InScopeOf(branch, [&] {
      const size_t failures = failures_.size();
      for (const onnx::NodeProto& node : branch.node) Try(node).IgnoreError();
      failures_.resize(failures);
      std::vector<Type> types;
      for (const auto& output : branch.output) {
        if (!ValueOf(output.name)) break;
        types.push_back(ValueOf(output.name)->type);
      }
      return types;
    });
  };
  std::vector<Type> common = types_of(branching.attribute[0].g);
  const std::vector<Type> other = types_of(branching.attribute[1].g);
  const auto alike = [](const Type& a, const Type& b) {
    return a.dtype == b.dtype && a.rank() == b.rank();
  };
  common.erase(std::ranges::mismatch(common, other, alike).in1, common.end());
  for (size_t i = 0; i < common.size(); ++i) {
    for (int axis = 0; axis < common[i].rank(); ++axis) {
      if (common[i].shape[axis] != other[i].shape[axis]) common[i].shape[axis] = state_.Unknown();
    }
  }
  return common;
}

// The operator's definition is trusted before the file, in which a trace may have left one run's
// sizes.
void Importer::AddOpaque(const onnx::NodeProto& proto) {
  std::vector<Node*> inputs = ListOf(proto.input, std::bind_front(&Importer::ValueOf, this));
  const std::vector<Type> types = OperatorOf(proto) == "If" && proto.attribute.size() == 2
                                      ? TypesOfBranches(proto)
                                      : OpaqueTypes({proto, inputs, state_});
  std::erase(inputs, nullptr);
  state_.builder.set_source(NameOf(proto));
  for (size_t i = 0; i < proto.output.size(); ++i) {
    const std::string& name = proto.output[i];
    if (nested_) values_.erase(name);
    if (name.empty() || (values_.contains(name) && values_.at(name).ok())) continue;
    const auto declared = nested_ ? declared_.end() : declared_.find(name);
    const bool told = declared != declared_.end() && declared->second->has_shape();
    const StatusOr<Type> type = i < types.size() ? types[i]
                                : told           ? DeclaredType(*declared->second)
                                                 : InvalidArgumentError("");
    const StatusOr<Node*> value = type.ok() ? state_.builder.Opaque(inputs, *type) : type.status();
    if (value.ok()) values_[name] = *value;
    if (!value.ok()) lost_.insert(name);
  }
}

void Importer::Hide(const onnx::NodeProto& proto, bool alike) {
  for (const std::string& name : proto.output) {
    Node* value = cut_at_.contains(name) ? nullptr : ValueOf(name);
    if (value && !alike) values_.erase(name);
    if (value && alike && !KnownElements(*value))
      values_[name] = state_.builder.Opaque({value}, value->type).value_or(value);
  }
  if (!alike) AddOpaque(proto);
}

void Importer::FindUnsupportedInside(const onnx::NodeProto& proto) {
  for (const onnx::AttributeProto& attribute : proto.attribute) {
    for (const onnx::NodeProto& inner : attribute.g.node) {
      if (!AllOnnxRules().contains(OperatorOf(inner))) failures_.push_back({&inner, ""});
      FindUnsupportedInside(inner);
    }
  }
}

// Files seldom give the shapes inside a model, so those at a cut come from the nodes before it. A
// list of sizes there is no input if the inputs' extents tell its elements.
Status Importer::Start(const Cut& cut) {
  cut_at_ = cut.from;
  std::optional<Importer> before;
  if (!cut.from.empty()) {
    const StatusOr<Cut> earlier =
        Cut::Make(*file_.model.graph, {}, {cut.from.begin(), cut.from.end()});
    if (!earlier.ok() || !before.emplace(file_, options_).Run(*earlier).ok()) before.reset();
  }
  Status status;
  ExtentTranslator translator;
  std::vector<std::string> lists;
  for (const std::string& name : cut.inputs) {
    const Node* inferred = before ? before->ValueOf(name) : nullptr;
    const bool given = initializers_.contains(name) || options_.samples.contains(name) ||
                       options_.shapes.contains(name);
    if (!given && inferred && KnownElements(*inferred)) {
      lists.push_back(name);
    } else {
      status.Update(AddInput(name, inferred, translator));
    }
  }
  for (const std::string& name : lists) {
    const Node& list = *before->ValueOf(name);
    if (const std::optional<Shape> sizes = translator.Translate(*KnownElements(list))) {
      ASSIGN_OR_RETURN(values_[name],
                       state_.extents.Make(*sizes, list.type.shape, list.type.dtype));
    } else {
      status.Update(AddInput(name, &list, translator));
    }
  }
  return status;
}

// What only follows from an earlier failure is not noted.
StatusOr<Nodes> Importer::AddOrNoteFailure(const onnx::NodeProto& proto) {
  if (const std::string op = OperatorOf(proto); !AllOnnxRules().contains(op)) {
    failures_.push_back({&proto, ""});
    return InvalidArgumentError(op == proto.op_type ? "it" : Quoted(op), " is not supported");
  }
  for (const std::string& name : NamesRead(proto)) {
    if (lost_.contains(name)) return InvalidArgumentError(kUntyped, Quoted(name));
  }
  const size_t before = graph_.nodes.size();
  const Status status = Add(proto);
  if (status.ok()) return NodesFrom(before);
  // The builder's errors name the op that the node became.
  const std::string message = Cat(status.message());
  const std::string mention = Cat(" ", Quoted(NameOf(proto)), ": ");
  const size_t at = message.find(mention);
  const bool mentions = at != std::string::npos && at == message.find(' ');
  failures_.push_back({&proto, message.substr(mentions ? at + mention.size() : 0)});
  return InvalidArgumentError(failures_.back().message);
}

StatusOr<Nodes> Importer::Try(const onnx::NodeProto& proto) {
  StatusOr<Nodes> made = AddOrNoteFailure(proto);
  if (made.ok()) return made;
  FindUnsupportedInside(proto);
  AddOpaque(proto);
  return made;
}

Status Importer::Run(const Cut& cut) {
  RETURN_IF_ERROR(Start(cut));
  for (const onnx::NodeProto* node : cut.nodes) Try(*node).IgnoreError();
  return {};
}

// A line for each operator.
Status Importer::DescribeFailures() const {
  constexpr size_t kNamed = 3;
  const auto describe = [](const Failure& failure) {
    return Cat(Describe(*failure.node), ": ", failure.message);
  };
  if (failures_.size() == 1 && !failures_[0].message.empty())
    return InvalidArgumentError(describe(failures_[0]));
  std::map<std::string, std::vector<const Failure*>> by_operator;
  for (const Failure& failure : failures_)
    by_operator[OperatorOf(*failure.node)].push_back(&failure);
  std::string lines;
  for (auto& [op, all] : by_operator) {
    const size_t count = all.size(), shown = all[0]->message.empty() ? std::min(count, kNamed) : 1;
    all.resize(shown);
    const std::string names =
        Join(all, ", ", [](const Failure* failure) { return Quoted(NameOf(*failure->node)); });
    const std::string quoted = Quoted(op);
    lines += Cat("\n  ",
                 all[0]->message.empty()
                     ? Cat(quoted.substr(1, quoted.size() - 2), " is not supported: ", names)
                     : describe(*all[0]),
                 count > shown ? Cat(" (and ", count - shown, " more)") : "");
  }
  return InvalidArgumentError(failures_.size(), " of its nodes cannot be imported:", lines);
}

StatusOr<Graph> Importer::Finish(const Cut& cut) {
  if (!failures_.empty()) return DescribeFailures();
  for (const std::string& name : cut.outputs) {
    ASSIGN_OR_RETURN(Node * value, Annotate(Find(name), "an output"));
    graph_.outputs.push_back({name, value});
  }
  graph_.RemoveDeadNodes();
  AllowExcessPrecision(graph_);
  RETURN_IF_ERROR(Verify(graph_).status());
  return std::move(graph_);
}

}  // namespace detfuse
