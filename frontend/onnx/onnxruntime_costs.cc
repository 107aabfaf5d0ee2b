// Times are in ns on one core. They were fitted to ONNX Runtime 1.24 and 1.32, whichever was
// faster, on a 2.4 GHz AMD EPYC with AVX2. Only their ratios matter.
#include <cmath>

#include "codegen/cpu/backend.h"
#include "codegen/cpu/strips.h"
#include "codegen/cpu/winograd.h"
#include "codegen/cuda/backend.h"
#include "frontend/onnx/onnxruntime.h"
#include "ops/indexing.h"
#include "ops/selection.h"
#include "ops/window.h"
#include "passes/analysis/family.h"
#include "passes/runner.h"

namespace detfuse {
namespace {

constexpr Cpu kCpu{"avx2", 8, 16};
constexpr double kProduct = 1.0 / 46;  // One multiply-add, on either side.
constexpr double kGather = 0.13;       // Copying an element from under a tap.
constexpr double kWeight = 0.12;       // Reading a weight from memory.
constexpr double kPass = 0.3;          // Reading an element and writing one.
constexpr double kHandOver = 12000;

struct Cost {
  double ours = 0, theirs = 0;

  Cost operator*(double count) const { return {ours * count, theirs * count}; }
  Cost operator+(const Cost& other) const { return {ours + other.ours, theirs + other.theirs}; }
};

// Whether it will be folded. A transposed conv's filter is three views from its constant.
bool IsFixed(const Node& node, int depth = 4) {
  if (node.leaf()) return node.is(OpKind::kConstant);
  const auto fixed = [&](const Node* operand) { return IsFixed(*operand, depth - 1); };
  return depth > 0 && !node.is(OpKind::kAnchor) && !node.is(OpKind::kComposite) &&
         AttributeSymbols(node).empty() && std::ranges::all_of(node.operands, fixed);
}

const Node& BehindViews(const Node& node) {
  return node.is(OpKind::kView) && !node.operands.empty() ? BehindViews(node.data()) : node;
}

bool IsDequantised(const Node* node) { return BehindViews(*node).is(op::kDequantize); }

// Whether ONNX Runtime multiplies its factors as 8-bit integers. A plan does if the second is
// fixed.
bool IsQuantised(const Node& product) {
  return product.is(op::kConv, op::kMatMul) && IsDequantised(product.operands[0]) &&
         IsDequantised(product.operands[1]);
}

// One multiply-add of 8-bit integers. Without VNNI, ONNX Runtime's may saturate and ours do not.
Cost ByteProduct() {
  return HostCpu().has_vnni() ? Cost{kProduct / 3, kProduct / 3.3}
                              : Cost{kProduct / 1.3, kProduct / 1.5};
}

double InLanes(double count) { return std::ceil(count / kCpu.lanes) * kCpu.lanes; }

// ONNX Runtime computes four vectors of filters at once, and fewer at a lower rate.
double InSets(double filters) {
  constexpr double kRest[] = {0, 18, 20, 26};
  const int64_t vectors = InLanes(filters) / kCpu.lanes, rest = vectors % 4;
  return (vectors - rest) * kCpu.lanes + kRest[rest];
}

class Estimator {
 public:
  // A batch of maps of unknown size has one. Other symbols are 64, or more if a conv's map would
  // then be small.
  Estimator(const Nodes& nodes, const Replaceable& replaceable,
            std::vector<Definition> definitions = {})
      : replaceable_(replaceable), definitions_(std::move(definitions)) {
    constexpr int64_t kLargest = 1024, kLeastSide = 32;
    std::set<std::string> symbols;
    Shape sides;
    const auto collect = [&](const Shape& shape) {
      for (const Dim& extent : shape) extent.CollectSymbols(symbols);
      if (shape.size() == 4 && !IsConstant({shape[2], shape[3]})) shape[0].CollectSymbols(batches_);
    };
    for (const Node* node : nodes) {
      collect(node->type.shape);
      for (const Node* operand : node->operands) collect(operand->type.shape);
      symbols.merge(AttributeSymbols(*node));
      if (node->has(kConvolves)) sides.push_back(node->type.shape[3]);
    }
    for (const auto& [symbol, value] : definitions_) value.CollectSymbols(symbols);
    const auto small = [&](const Dim& side) { return !side.constant() && Of(side) < kLeastSide; };
    for (const std::string& symbol : symbols) sizes_[symbol] = 1;
    for (Resize(64); size_ < kLargest && std::ranges::any_of(sides, small);) Resize(size_ * 2);
  }

  int64_t size() const { return size_; }
  void Resize(int64_t size) {
    size_ = size;
    for (auto& [symbol, value] : sizes_) value = batches_.contains(symbol) ? 1 : size;
    for (const auto& [symbol, value] : definitions_) sizes_[symbol] = value.Evaluate(sizes_);
  }
  double Of(const Dim& extent) const { return std::max<int64_t>(extent.Evaluate(sizes_), 1); }

  double Elements(const Node& node) const {
    double count = 1;
    for (const Dim& extent : node.type.shape) count *= Of(extent);
    return count;
  }

  Cost Of(const Node& node) const {
    if (node.leaf() || IsFixed(node)) return {};
    // Not every release has a kernel for these.
    if (node.is(op::kDeformConv) || node.type.dtype == DType::kBF16) return {0, INFINITY};
    if (IsQuantised(node)) return OfQuantised(node);
    if (node.has(kConvolves)) return OfConv(node);
    if (node.is(op::kMatMul)) return OfMatMul(node);
    if (node.is(op::kReduce)) return Cost{0.15, kPass} * Elements(node.data());
    if (node.is(op::kArgMax)) return Cost{1.1, 1} * Elements(node.data());
    if (node.is(op::kTopK)) {
      const double for_row = 20 / Of(node.data().type.shape[node.get(attr::kAxis)]);
      return Cost{4 + for_row, node.get(attr::kCount) == 1 ? 1.4 : 4.5} * Elements(node.data());
    }
    return OfElement(node) * Elements(node);
  }

 private:
  // ONNX Runtime skips the taps that fall on padding.
  double ShareInside(const WindowAxis& axis) const {
    const double reach = (Of(axis.taps) - 1) * axis.dilation;
    const double padding = (axis.pad + axis.far_pad).Evaluate(sizes_);
    return std::max(1 - std::min(padding, reach) / 4 / Of(axis.in), 1 / Of(axis.taps));
  }

  // ONNX Runtime has its blocked layout only for a filter that no run can replace. Otherwise it
  // copies what lies under the taps, and passes over the result again for the bias and activation.
  // This is for one tap of one pixel of one group.
  static double OfPlainConv(const Window& window, double taps, double depth, double filters) {
    const bool strided = window[1].stride > 1;
    const double copy = strided ? 3 * kPass : taps > 1 ? kPass : 0;
    return depth * (filters * kProduct + copy) + filters * kPass / taps;
  }

  // Both sides copy bytes from under the taps. ONNX Runtime then passes over the sums in memory.
  Cost OfQuantised(const Node& product) const {
    constexpr double kRequantise = 0.4;
    const Node& right = *product.operands[1];
    const Shape& factor = right.type.shape;
    const bool conv = product.is(op::kConv);
    const double filters = conv ? Of(factor[0]) / product.get(attr::kGroups) : Of(factor.back());
    const double depth = conv ? Elements(right) / Of(factor[0]) : Of(factor.end()[-2]);
    const Cost term = ByteProduct() * InLanes(filters) + Cost{kGather, kGather} * 0.25;
    Cost cost = term * (Elements(product) / filters * depth) +
                Cost{kWeight, kWeight} * (Elements(right) / 4);
    const bool depthwise = conv && factor[1] == 1 && filters == 1;
    if (depthwise) cost.theirs = Elements(product) * depth * kProduct;
    if (depthwise || !IsFixed(right)) cost.ours = (conv ? OfConv(product) : OfMatMul(product)).ours;
    return cost + Cost{0, kRequantise} * Elements(product);
  }

  Cost OfConv(const Node& conv) const {
    const Node& filter = *conv.operands[1];
    const Window window = WindowOf(conv);
    const double groups = conv.get(attr::kGroups), weights = Elements(filter);
    const double filters = Of(filter.type.shape[0]) / groups, depth = Of(filter.type.shape[1]);
    const double taps = Of(window[0].taps) * Of(window[1].taps);
    const bool transposed = conv.is(op::kConvTranspose), fixed = IsFixed(filter);
    const double pixels = transposed ? Elements(conv.data()) / depth : Elements(conv) / filters;
    // Strips copy each pixel once at most, and few filters fill their lanes. A 1x1 conv needs no
    // copy.
    const bool strips = fixed && groups == 1 && weights <= cpu::kMostStripWeights;
    const double copied = strips ? (taps > 1 ? 1 / taps : 0) : taps > 1 ? 1 : 0;
    const double dense = depth * (strips ? std::max(filters, 4.0) : InLanes(filters)) * kProduct +
                         std::max<double>(depth, kCpu.lanes) * kGather * copied;
    const bool depthwise = filters == 1 && depth == 1;
    const double by_channel = InLanes(groups) / groups * (0.08 / taps + 1.5 * kProduct);
    const double inside = ShareInside(window[0]) * ShareInside(window[1]);
    Cost cost;  // For one tap of one pixel of one group.
    if (transposed) {
      cost = {depthwise ? by_channel + kProduct : dense + (strips ? 0.5 : filters / 2),
              filters * (depth * kProduct + 0.5) + depth * kGather / taps};
    } else if (depthwise) {
      cost = {by_channel, groups > 1 ? 2 * kProduct * inside : 6 * kProduct};
    } else {
      cost = {dense, depth * InSets(filters) * kProduct * inside};
      cost.theirs += (depth + filters) * kPass / 8 / taps;
      if (groups > 1) cost.ours *= 1.2;
      if (fixed && !strips && window[1].dilation >= 4 && depth >= 32)
        cost.ours *= std::sqrt(inside);
      // It must transpose what ONNX Runtime hands over, once for each tap.
      if (conv.data().is(OpKind::kInput) && depth >= kCpu.lanes) cost.ours *= 1.3;
    }
    if (const Node& weight = BehindViews(filter);
        !transposed && (!fixed || replaceable_.contains(weight.name)))
      cost.theirs = OfPlainConv(window, taps, depth, filters);
    cost = cost * (pixels * taps) + Cost{fixed ? kWeight : 1.5, kWeight} * weights;
    const std::optional<WinogradTile> tile = ChooseWinograd(conv, kCpu);
    if (tile && !suits_winograd_.contains(&conv))
      suits_winograd_[&conv] = static_cast<bool>(CheckWinogradFilter(conv));
    if (!tile || !suits_winograd_[&conv]) return cost;
    double tiles = Of(conv.type.shape[0]), points = 1;
    for (int i = 0; i < 2; ++i) {
      tiles *= std::ceil(Of(window[i].out) / (*tile)[i].outputs);
      points *= (*tile)[i].pixels();
    }
    const double point = depth * InLanes(filters) * kProduct + (depth + filters) * 1.5 * kGather;
    return {points * (tiles * point + depth * filters * 1.5 * kWeight), cost.theirs};
  }

  Cost OfMatMul(const Node& product) const {
    const Node& right = *product.operands[1];
    const Shape &shape = product.type.shape, &factor = right.type.shape;
    const double columns = Of(shape.back());
    const double terms = Elements(product) / columns * Of(factor.end()[-2]);
    Cost term{InLanes(columns) * kProduct + 2 * kGather, std::max(columns, 12.0) * kProduct};
    // A computed factor is packed in each run, in whole tiles if its width varies.
    const double packed = shape.back().constant() ? columns : std::ceil(columns / 48) * 48;
    if (!IsFixed(right)) term.ours = std::max(term.ours, 1.35 * packed * kProduct);
    return term * terms + Cost{IsFixed(right) ? kWeight : 1.5, kWeight} * Elements(right);
  }

  // For each element of the result.
  static Cost OfElement(const Node& node) {
    if (node.is(op::kReshape, op::kExtents, op::kBiasAdd)) return {};
    // Either side has these inside other kernels, and a table for a function of 8-bit integers.
    if (node.is(op::kDequantize)) return {};
    if (node.is(op::kQuantize)) return {0.08, 0};
    if (node.is(OpKind::kPointwise) && std::ranges::any_of(node.operands, IsDequantised))
      return {0.05, kPass};
    if (node.is(op::kConcat, op::kSlice, op::kExpand)) return {kPass / 2, kPass};
    if (node.has(kPools)) {
      const double taps = node.get(attr::kKernel)[0] * node.get(attr::kKernel)[1];
      return {0.2 + taps * 0.02, taps * 0.04};
    }
    if (node.is(op::kRoiAlign)) return {2, 5};
    if (node.is(op::kGather)) {  // ONNX Runtime copies whole slices where it can.
      const bool slices = node.operands[1]->type.shape.back() == 1;
      return {CountIndexed(node) > 1 ? 5 : slices ? 0.85 : 3, slices ? 0.2 : 1};
    }
    if (node.is(op::kSoftmax))
      return {1, node.get(attr::kAxes).back() + 1 == node.type.rank() ? 1.1 : 5};
    if (node.is(op::kResize) && node.get(attr::kResizeMode) == sampling::Rule::kLinear)
      return {0.45, 0.7};
    if (node.is(op::kResize, op::kPad)) return {kPass, kPass};
    static const std::map<std::string, Cost> kMeasured = {
        {op::kElu, {1.2, 2.1}},      {op::kErf, {1.9, 0.8}},    {op::kGelu, {1, 1}},
        {op::kGeluTanh, {0.8, 0.6}}, {op::kMish, {0.7, 13}},    {op::kSoftplus, {2, 13}},
        {op::kLayerNorm, {1.3, 1}},  {"sin", {1.3, 1.8}},       {"cos", {1.3, 1.8}},
        {"pow", {1.5, 3.6}},         {"fmod", {2.1, 6}},        {op::kCumSum, {0.4, 0.4}},
        {op::kGridSample, {7, 9.5}}, {op::kScatter, {0.2, 0.2}}};
    if (kMeasured.contains(node.op->name)) return kMeasured.at(node.op->name);
    if (!node.is(OpKind::kPointwise)) return {0.7, 0.6};
    // Ours are all in some kernel's epilogue. ONNX Runtime's conv takes a sum and an activation.
    const bool fused =
        node.is(op::kRelu, op::kClip, op::kPrelu, op::kHardSigmoid, op::kHardSwish, op::kAdd) &&
        std::ranges::any_of(node.operands,
                            [](const Node* x) { return x->is(op::kConv, op::kBiasAdd); });
    if (node.is(op::kSigmoid)) return {0.35, 0.35};
    if (node.is(op::kTanh, op::kExp, op::kLog)) return {0.7, 0.35};
    return {0.05, !fused ? kPass : node.is(op::kRelu) ? 0.05 : kPass / 2};
  }

  const Replaceable& replaceable_;
  const std::vector<Definition> definitions_;
  std::set<std::string> batches_;
  int64_t size_ = 0;
  Bindings sizes_;
  mutable NodeMap<bool> suits_winograd_;
};

// Whether only the family of last resort would take it.
bool IsScalar(const Node& conv, bool on_cpu) {
  static const PassContext kOnCpu{{}, cpu::MakeTarget(kCpu)}, kOnGpu{{}, CudaTarget(80, false)};
  return !CouldChoose(on_cpu ? kOnCpu : kOnGpu, conv,
                      [](const Family& family) { return family.has(kOptional); });
}

Status Slower(const Cost& cost) {
  return InvalidArgumentError("ONNX Runtime is expected to be as fast, at ",
                              std::llround(cost.theirs / 1000), " us to our ",
                              std::llround(cost.ours / 1000));
}

// `cost` is what it takes whatever the sizes.
Cost CostOfGraph(const Graph& graph, Cost cost, const std::set<std::string>& edges,
                 const Estimator& estimator) {
  constexpr double kKernel = 1200;
  // Both sides change the layout at the model's edges. Elsewhere ONNX Runtime alone may not need
  // to.
  const auto cross = [&](const std::string& name, const Node& value) {
    if (!edges.contains(name)) cost.ours += kPass * estimator.Elements(value);
  };
  for (const Node& node : graph.nodes) {
    cost = cost + estimator.Of(node);
    if (node.is(OpKind::kAnchor) || node.is(op::kAffineGroupNorm)) cost.ours += kKernel;
    if (node.is(op::kLayerNorm)) cost.ours += 3 * kKernel;
    if (node.is(OpKind::kInput)) cross(node.name, node);
  }
  for (const auto& [name, value] : graph.outputs) cross(name, *value);
  return cost;
}

// The elements of the inputs whose size varies. A few of those tell enough.
Dim VaryingElements(const Graph& graph) {
  constexpr int kMostInputs = 16;
  Dim elements = 0;
  for (int count = 0; const Port& port : graph.InputPorts()) {
    if (IsConstant(port.type.shape)) continue;
    elements = elements + Product(port.type.shape);
    if (++count == kMostInputs) break;
  }
  return elements;
}

}  // namespace

Status CheckKernelSpeed(const Nodes& made, bool cpu, const Replaceable& replaceable) {
  constexpr double kSlow = 1.6;
  for (const Node* node : made) {
    if (node->is(op::kDeformConv) || !(node->has(kMultiplies) || node->is(op::kGather))) continue;
    if (node->has(kConvolves) && IsScalar(*node, cpu))
      return InvalidArgumentError(
          "ONNX Runtime is faster than the scalar conv_general that it would take");
    const Estimator estimator({node}, replaceable);
    const Cost cost = estimator.Of(*node);
    const double cut =
        kHandOver + 2 * kPass * (estimator.Elements(node->data()) + estimator.Elements(*node));
    if (cpu && cost.ours > kSlow * cost.theirs + cut) return Slower(cost);
  }
  return {};
}

Status CheckPartSpeed(Part& part, const std::set<std::string>& edges,
                      const Replaceable& replaceable) {
  constexpr double kLeastGain = 1.03, kMostLoss = 1.05, kOperator = 600, kCompare = 0.4;
  const auto fused = std::ranges::count_if(
      part.graph.nodes, [](const Node& node) { return node.is(op::kQuantize, op::kDequantize); });
  Cost fixed{kHandOver, kOperator * std::max<int64_t>(std::ssize(part.operators) - fused, 1)};
  for (const auto& [name, size] : replaceable) fixed.ours += kCompare * size;
  Graph graph = part.graph.Clone();  // Neither side pools a box on every level.
  RETURN_IF_ERROR(RunPasses(graph, {"pyramid"}, {}).status());
  Estimator estimator(graph.AllNodes(), replaceable, graph.definitions);
  const Cost typical = CostOfGraph(graph, fixed, edges, estimator);
  if (typical.theirs < kLeastGain * typical.ours) return Slower(typical);

  // On a small map Winograd waits for its larger weights. A run that is left costs two hand-overs.
  const Dim elements = VaryingElements(graph);
  while (estimator.size() > 1 && !elements.constant()) {
    const auto enough = static_cast<int64_t>(estimator.Of(elements));
    estimator.Resize(estimator.size() * 7 / 8);
    const Cost cost = CostOfGraph(graph, fixed, edges, estimator);
    if (cost.ours <= kMostLoss * cost.theirs + 2 * kHandOver) continue;
    part.guards.push_back({"for a gain, the inputs' count of elements", elements,
                           Condition::Relation::kAtLeast, Min(elements, 1) * enough});
    break;
  }
  return {};
}

}  // namespace detfuse
