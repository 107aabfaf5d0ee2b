#include "frontend/onnx/remedies.h"

#include <ranges>

#include "frontend/onnx/importer.h"

namespace detfuse {
namespace {

using Names = std::vector<std::string>;
using NameSet = absl::flat_hash_set<std::string>;
using ProtoSet = absl::flat_hash_set<const onnx::NodeProto*>;

bool IsHeavy(const Node& node) {
  return node.is(OpKind::kAnchor) || (node.is(OpKind::kComposite) && !node.has(kActivates));
}

bool AnyIn(const Names& names, const NameSet& set) {
  return std::ranges::any_of(names, [&](const std::string& name) { return set.contains(name); });
}

class RemedyFinder {
 public:
  RemedyFinder(const OnnxFile& file, const Cut& cut, const LoadOptions& options)
      : file_(file), cut_(cut), options_(options), importer_(file, options) {}

  StatusOr<Remedies> Run() {
    RETURN_IF_ERROR(importer_.Start(cut_));
    for (const onnx::NodeProto* node : cut_.nodes) {
      const StatusOr<Nodes> made = importer_.Try(*node);
      if (!made.ok() && !Cat(made.status().message()).starts_with(kUntyped)) refused_.insert(node);
      if (made.ok() && std::ranges::any_of(*made, [](const Node* op) { return IsHeavy(*op); }))
        heavy_.insert(node);
      for (const std::string& name : node->output) {
        if (!name.empty() && !cut_.from.contains(name)) makers_[name] = node;
      }
    }
    Remedies remedies{cut_.nodes.size(), refused_.size()};
    if (refused_.empty()) return remedies;
    LoadOptions fixed = options_;
    fixed.shapes = FixedShapes();
    if (!fixed.shapes.empty() && Import(cut_, fixed).ok()) remedies.shapes = fixed.shapes;
    remedies.before = Tried(Before());
    remedies.after = Tried(After());
    return remedies;
  }

 private:
  StatusOr<Graph> Import(const Cut& cut, const LoadOptions& options) const {
    Importer importer(file_, options);
    RETURN_IF_ERROR(importer.Run(cut));
    return importer.Finish(cut);
  }

  std::optional<Remedies::Piece> Tried(Remedies::Piece piece) const {
    constexpr size_t kMaxNames = 16;  // More would bury the reasons.
    if (piece.from.size() + piece.to.size() > kMaxNames) return {};
    const StatusOr<Cut> cut = Cut::Make(*file_.model.graph, piece.from, piece.to);
    const StatusOr<Graph> graph = cut.ok() ? Import(*cut, options_) : cut.status();
    if (!graph.ok() || std::ranges::none_of(graph->nodes, IsHeavy)) return {};
    piece.nodes = cut->nodes.size();
    return piece;
  }

  // One picture of a usual size, unless the call's own tensors tell. Empty if all are fixed.
  std::map<std::string, Shape> FixedShapes() const {
    constexpr int64_t kSide = 640;
    std::map<std::string, Shape> shapes;
    bool changed = false;
    for (const auto& [name, type] : importer_.graph().InputPorts()) {
      if (IsConstant(type.shape) && !options_.shapes.contains(name)) continue;
      changed |= !IsConstant(type.shape);
      const auto sample = options_.samples.find(name);
      const bool told = !options_.pixels && sample != options_.samples.end() &&
                        sample->second.rank() == type.rank();
      for (Dim& extent : shapes[name] = type.shape) {
        const int axis = &extent - shapes[name].data();
        if (extent.constant()) continue;
        extent = told                            ? sample->second.shape[axis]
                 : axis == 0                     ? 1
                 : axis == 1 && type.rank() == 4 ? 3
                                                 : kSide;
      }
    }
    return changed ? shapes : decltype(shapes)();
  }

  // The outputs that need no refused node, and what else the host needs to go on from there.
  Remedies::Piece Before() const {
    NameSet spoilt, cheap;  // The host can make the second from weights, inputs, sizes and outputs.
    Names handed;
    const auto is_cheap = [&](const std::string& name) {
      return !makers_.contains(name) || cheap.contains(name) || Contains(cut_.outputs, name);
    };
    for (const onnx::NodeProto* node : cut_.nodes) {
      const Names read = NamesRead(*node);
      if (refused_.contains(node) || AnyIn(read, spoilt)) {
        for (const std::string& name : read) {
          if (!spoilt.contains(name) && !is_cheap(name)) handed.push_back(BeforeGrowing(name));
        }
        spoilt.insert(node->output.begin(), node->output.end());
      } else if (node->op_type == "Shape" ||
                 (!heavy_.contains(node) && std::ranges::all_of(read, is_cheap))) {
        cheap.insert(node->output.begin(), node->output.end());
      }
    }
    Remedies::Piece piece{.from = options_.from};
    NameSet listed;
    for (const Names* names : {&cut_.outputs, &std::as_const(handed)}) {
      for (const std::string& name : *names) {
        if (!spoilt.contains(name) && listed.insert(name).second) piece.to.push_back(name);
      }
    }
    return piece;
  }

  // A tensor is better handed over before it is padded or repeated.
  std::string BeforeGrowing(std::string name) const {
    for (auto maker = makers_.find(name); maker != makers_.end(); maker = makers_.find(name)) {
      const std::string& op = maker->second->op_type;
      if (op != "Pad" && op != "Expand" && op != "Tile") break;
      if (!makers_.contains(maker->second->input[0])) break;
      name = maker->second->input[0];
    }
    return name;
  }

  Remedies::Piece After() {
    NameSet early;  // What the refused nodes read and make, and all that leads to that.
    Names read_later;
    for (const onnx::NodeProto* node : std::views::reverse(cut_.nodes)) {
      const Names read = NamesRead(*node);
      if (refused_.contains(node) || AnyIn(node->output, early)) {
        early.insert(read.begin(), read.end());
        early.insert(node->output.begin(), node->output.end());
        early.erase("");
      } else {
        read_later.insert(read_later.end(), read.rbegin(), read.rend());
      }
    }
    Remedies::Piece piece;
    NameSet listed;
    for (const std::string& name : std::views::reverse(read_later)) {
      const Node* value = importer_.ValueOf(name);
      const bool made_early = makers_.contains(name) && early.contains(name) &&
                              !(value && value->is(OpKind::kConstant));
      if ((made_early || cut_.from.contains(name)) && listed.insert(name).second)
        piece.from.push_back(name);
    }
    if (!options_.to.empty() || AnyIn(cut_.outputs, early)) {
      std::ranges::copy_if(cut_.outputs, std::back_inserter(piece.to),
                           [&](const std::string& name) { return !early.contains(name); });
    }
    return piece;
  }

  const OnnxFile& file_;
  const Cut& cut_;
  const LoadOptions& options_;
  Importer importer_;
  ProtoSet refused_, heavy_;
  absl::flat_hash_map<std::string, const onnx::NodeProto*> makers_;
};

}  // namespace

StatusOr<Remedies> FindRemedies(std::string_view bytes, const Path& path,
                                const LoadOptions& options) {
  ASSIGN_OR_RETURN(const OnnxFile file, OnnxFile::Parse(bytes, path));
  ASSIGN_OR_RETURN(const Cut cut, Cut::Make(*file.model.graph, options.from, options.to));
  return RemedyFinder(file, cut, options).Run();
}

}  // namespace detfuse
