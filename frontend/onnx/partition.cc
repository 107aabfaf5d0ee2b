#include "frontend/onnx/partition.h"

#include <ranges>

#include "absl/container/node_hash_map.h"
#include "frontend/onnx/onnxruntime_costs.h"
#include "frontend/onnx/onnxruntime_guards.h"
#include "ir/verifier.h"

namespace detfuse {
namespace {

// One attempt. A part that fails to import bars the nodes at fault from the next.
class Divider {
 public:
  Divider(const OnnxFile& file, const LoadOptions& load, const Cut& cut, Reasons& barred,
          const DivisionOptions& division)
      : file_(file),
        cut_(cut),
        barred_(barred),
        division_(division),
        survey_(file, load, cut, barred, division),
        findings_(survey_.findings()),
        wanted_(cut.outputs.begin(), cut.outputs.end()) {
    const onnx::GraphProto& graph = file.model.graph();
    for (const auto& input : graph.input()) given_.insert(input.name());
    for (const auto& tensor : graph.initializer()) {
      if (division.host != Host::kAny && given_.contains(tensor.name()))
        replaceable_[tensor.name()] = *Product(ToShape(tensor.dims())).constant();
    }
    Connect();
    AssignLevels(vertices_);
    Claim();
  }

  bool settled() const { return settled_; }

  Division Run() {
    Division division;
    for (const auto& [stage, members] : Members()) {
      if (StatusOr<OnnxPart> part = Import(members); part.ok()) {
        division.parts.push_back(*std::move(part));
      } else {
        division.left.push_back(Cat("the part that starts at ", Describe(*cut_.nodes[members[0]]),
                                    ": ", part.status().message()));
        for (const size_t i : members) owners_[i] = kHost;
      }
    }
    for (OnnxPart& part : division.parts) ChooseLayouts(part.graph);
    AddReasons(division.left);
    return division;
  }

 private:
  static constexpr int kHost = -1;

  void Connect() {
    for (size_t i = 0; i < cut_.nodes.size(); ++i) {
      Vertex& vertex = vertices_.emplace_back(findings_[i].role);
      for (const std::string& name : reads_.emplace_back(NamesRead(*cut_.nodes[i]))) {
        readers_[name].push_back(i);
        if (makers_.contains(name)) vertex.operands.push_back(makers_[name]);
      }
      for (const std::string& name : cut_.nodes[i]->output()) {
        if (!cut_.from.contains(name)) makers_.try_emplace(name, i);
      }
    }
  }

  // A host gives each node to one runner. So a light node goes to the part of all its readers, and
  // sizes that no node of their part reads are left to the host, which mostly needs them itself.
  void Claim() {
    owners_.assign(vertices_.size(), kHost);
    for (size_t i = vertices_.size(); i-- > 0;) {
      const auto& [role, operands, stage, inside] = vertices_[i];
      std::set<int> readers;
      for (const std::string& name : cut_.nodes[i]->output()) {
        for (const size_t reader : readers_[name]) readers.insert(owners_[reader]);
      }
      const bool spare = role == Role::kLight && findings_[i].gives_sizes &&
                         cut_.nodes[i]->op_type() != "Shape" && !readers.contains(stage);
      if (inside && !spare) {
        owners_[i] = stage;
      } else if (role == Role::kLight && readers.size() == 1) {
        owners_[i] = *readers.begin();
      }
    }
  }

  std::map<int, std::vector<size_t>> Members() const {
    std::map<int, std::vector<size_t>> members;
    for (size_t i = 0; i < owners_.size(); ++i) {
      if (owners_[i] != kHost) members[owners_[i]].push_back(i);
    }
    return members;
  }

  // What the part's nodes read from outside, less what light nodes make of the rest. Repeating
  // those shows how the tensors are related, as a pooler's boxes are to their areas.
  std::vector<std::string> FindInputs(const std::vector<size_t>& members) {
    const int part = owners_[members[0]];
    std::set<std::string> given, derived;
    std::vector<std::string> inputs;
    const auto is_weight = [&](const std::string& name) {
      return !makers_.contains(name) && std::ranges::count(cut_.inputs, name) == 0;
    };
    for (const size_t i : members) {
      for (const std::string& name : reads_[i]) {
        const bool own = makers_.contains(name) && owners_[makers_[name]] == part;
        if (!own && !is_weight(name) && given.insert(name).second) inputs.push_back(name);
      }
    }
    const auto at_hand = [&](const std::string& name) {
      return given.contains(name) || derived.contains(name) ||
             (is_weight(name) && !replaceable_.contains(name));
    };
    for (size_t i = 0; i < members.back(); ++i) {
      if (vertices_[i].role == Role::kLight && std::ranges::all_of(reads_[i], at_hand))
        derived.insert(cut_.nodes[i]->output().begin(), cut_.nodes[i]->output().end());
    }
    std::erase_if(inputs, [&](const std::string& name) { return derived.contains(name); });
    return inputs;
  }

  bool StaysAmongParts(const std::string& name) {
    return !wanted_.contains(name) && std::ranges::all_of(readers_[name], [&](size_t reader) {
      return owners_[reader] != kHost || cut_.nodes[reader]->op_type() == "Shape";
    });
  }

  Status CheckWorth(const std::vector<size_t>& members) const {
    constexpr int64_t kLeastWork = 4096;
    constexpr int kMaxParts = 512;
    if (owners_[members[0]] >= kMaxParts)
      return Invalid("a model has at most ", kMaxParts, " parts");
    int64_t work = 0;
    for (const size_t i : members) work = SaturatingAdd(work, findings_[i].work);
    if (division_.greedy || work >= kLeastWork) return {};
    return Invalid("its ", work, " multiply-adds would not repay the hand-over");
  }

  // On the CPU, ONNX Runtime keeps fp32 between the nodes of an fp16 model, which a border cannot.
  Status CheckHalves(const OnnxPart& part) {
    const auto widens = [&](size_t i) {
      const std::string& op = cut_.nodes[i]->op_type();
      return op != "Cast" && op != "Shape";
    };
    for (const auto& names : {part.from, part.to}) {
      for (const auto& [name, tensor] : survey_.Infer(names)) {
        if (tensor.type.dtype != DType::kF16 || !makers_.contains(name)) continue;
        const size_t maker = makers_[name];
        const auto crosses = [&](size_t i) { return owners_[i] != owners_[maker] && widens(i); };
        if (std::ranges::any_of(readers_[name], crosses))
          return Invalid(Quoted(name), " would pass in fp16, where ONNX Runtime keeps fp32");
      }
    }
    return {};
  }

  Status CheckSpeed(OnnxPart& part, const std::vector<size_t>& members) {
    PartBorder border{members.size(), wanted_};
    border.edges.insert(given_.begin(), given_.end());
    for (const size_t i : members) {
      for (const std::string& name : reads_[i])
        border.compared += replaceable_.contains(name) ? replaceable_[name] : 0;
    }
    return CheckPartSpeed(part.graph, border, part.guards);
  }

  StatusOr<OnnxPart> Import(const std::vector<size_t>& members) {
    RETURN_IF_ERROR(CheckWorth(members));
    OnnxPart part{.from = FindInputs(members)};
    const auto is_outside = [&](size_t reader) { return owners_[reader] != owners_[members[0]]; };
    for (const size_t i : members) {
      const onnx::NodeProto& node = *cut_.nodes[i];
      part.nodes.push_back(&node - file_.model.graph().node().data());
      ++part.operators[node.op_type()];
      std::ranges::copy_if(
          node.output(), std::back_inserter(part.to), [&](const std::string& name) {
            return wanted_.contains(name) || std::ranges::any_of(readers_[name], is_outside);
          });
    }
    ASSIGN_OR_RETURN(const Cut cut, Cut::Make(file_.model.graph(), part.from, part.to));
    ASSIGN_OR_RETURN(part.graph, ImportPinned(cut, members, part));
    if (division_.host == Host::kOnnxRuntimeOnCpu) {
      if (!division_.greedy) RETURN_IF_ERROR(CheckSpeed(part, members));
      RETURN_IF_ERROR(CheckHalves(part));
    }
    return part;
  }

  void ChooseLayouts(Graph& graph) {
    for (Node& node : graph.nodes) {
      if (node.is(OpKind::kInput) && channels_last_.contains(node.name))
        node.type.layout = Layout::kChannelsLast;
    }
    for (const auto& [name, value] : graph.outputs) {
      if ((value->computed() || value->is(op::kConcat)) && value->type.rank() == 4 &&
          IsFloat(value->type.dtype) && StaysAmongParts(name)) {
        value->type.layout = Layout::kChannelsLast;
        channels_last_.insert(name);
      }
    }
  }

  // It keeps the guards that the inputs' extents decide. `end` is the place of the last node.
  Status ImportNodes(Importer& importer, const Cut& cut, size_t end,
                     std::vector<Condition>& guards) {
    RETURN_IF_ERROR(importer.Start(cut));
    std::set<std::string> bound, known;
    const std::vector<Port> ports = importer.graph().InputPorts();
    for (const Port& port : ports) {
      for (const Dim& extent : port.type.shape) extent.CollectSymbols(bound);
    }
    // Sizes that are worked out, and not passed in, rest on the nodes before the part.
    Requirements found;
    for (size_t i = 0; ports.size() < cut.inputs.size() && i < end; ++i) {
      for (const Condition& guard : findings_[i].guards) RETURN_IF_ERROR(found.Add(guard));
    }
    for (const onnx::NodeProto* node : cut.nodes) {
      const std::optional<Nodes> made = TryNode(importer, *node);
      if (made && division_.host != Host::kAny)
        RETURN_IF_ERROR(AddOnnxRuntimeGuards(*node, *made, importer, found));
    }
    guards.clear();
    for (const Condition& guard : found.open()) {
      const Dim slack = guard.value - guard.bound;
      std::set<std::string> symbols;
      for (const Dim& side : {guard.value, guard.bound}) side.CollectSymbols(symbols);
      if (std::ranges::includes(bound, symbols) && known.insert(Cat(slack)).second)
        guards.push_back(guard);
    }
    return {};
  }

  // An extent that the part needs to be one number, such as a conv's channels, is made that number.
  StatusOr<Graph> ImportPinned(const Cut& cut, const std::vector<size_t>& members, OnnxPart& part) {
    for (Bindings pins;;) {
      Importer importer(file_, options_, survey_.Infer(cut.inputs), pins);
      const Status started = ImportNodes(importer, cut, members.back(), part.guards);
      StatusOr<Graph> graph = started.ok() ? importer.Finish(cut) : started;
      if (!graph.ok()) {
        Bar(importer, members);
        return graph;
      }
      const size_t known = pins.size();
      ASSIGN_OR_RETURN(const std::vector<Condition> requirements, Verify(*graph));
      for (const auto& [subject, value, relation, bound] : requirements) {
        if (relation != Condition::Relation::kEquals) continue;
        if (value.symbol() && bound.constant()) pins.emplace(*value.symbol(), *bound.constant());
        if (bound.symbol() && value.constant()) pins.emplace(*bound.symbol(), *value.constant());
      }
      if (pins.size() == known) return graph;
    }
  }

  void Bar(const Importer& importer, const std::vector<size_t>& members) {
    const size_t known = barred_.size();
    for (const Importer::Failure& failure : importer.failures()) {
      barred_.emplace(failure.holder ? failure.holder : failure.node, failure.Reason());
    }
    for (const size_t i : members) {
      if (Describe(*cut_.nodes[i]) == importer.stray())
        barred_.emplace(cut_.nodes[i], "its rows are used before they are put back");
    }
    settled_ &= barred_.size() == known;
  }

  // A line for each operator and reason, whatever names that quotes.
  void AddReasons(std::vector<std::string>& lines) const {
    std::map<std::string, std::vector<size_t>> kinds;
    for (size_t i = 0; i < findings_.size(); ++i) {
      const std::string& reason = findings_[i].reason;
      const std::string op = reason.starts_with(kUntyped) ? "" : cut_.nodes[i]->op_type();
      if (!reason.empty()) kinds[Cat(op, " ", reason.substr(0, reason.find('"')))].push_back(i);
    }
    std::vector<std::vector<size_t>> groups;
    std::ranges::move(std::views::values(kinds), std::back_inserter(groups));
    std::ranges::sort(groups);
    for (const std::vector<size_t>& group : groups) {
      lines.push_back(Cat(Describe(*cut_.nodes[group[0]]),
                          group.size() > 1 ? Cat(" (and ", group.size() - 1, " more)") : "", ": ",
                          findings_[group[0]].reason));
    }
  }

  const OnnxFile& file_;
  const Cut& cut_;
  Reasons& barred_;
  const DivisionOptions& division_;
  const LoadOptions options_ = {};
  Survey survey_;
  const std::vector<Survey::Finding>& findings_;
  const std::set<std::string> wanted_;
  std::set<std::string> given_;                 // The file's inputs.
  std::map<std::string, int64_t> replaceable_;  // The sizes of weights that a run may replace.
  std::vector<Vertex> vertices_;
  std::vector<std::vector<std::string>> reads_;
  absl::flat_hash_map<std::string, size_t> makers_;
  absl::node_hash_map<std::string, std::vector<size_t>> readers_;
  std::vector<int> owners_;  // The stage of the part that has each node.
  std::set<std::string> channels_last_;
  bool settled_ = true;
};

}  // namespace

StatusOr<Division> Divide(std::string_view bytes, const Path& folder, const LoadOptions& load,
                          const DivisionOptions& options) {
  constexpr int kMaxAttempts = 8;
  ASSIGN_OR_RETURN(const OnnxFile file, OnnxFile::Parse(bytes, folder));
  ASSIGN_OR_RETURN(const Cut cut, Cut::Make(file.model.graph(), load.from, load.to));
  Reasons barred;
  RETURN_IF_ERROR(Exclude(cut, options.exclude, barred));
  for (int attempt = 1;; ++attempt) {
    Divider divider(file, load, cut, barred, options);
    Division division = divider.Run();
    if (divider.settled() || attempt == kMaxAttempts) return division;
  }
}

}  // namespace detfuse
