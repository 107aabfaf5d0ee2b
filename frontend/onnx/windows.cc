// Convs, pools and Resize.
#include <algorithm>
#include <cmath>

#include "frontend/onnx/cubic.h"
#include "frontend/onnx/node.h"
#include "ops/samplers.h"

namespace detfuse {
namespace {

StatusOr<Attributes> WindowAttributes(Import& node) {
  if (const Type& map = node.inputs[0]->type; map.rank() != 4) {
    return InvalidArgumentError("only 1-D and 2-D windows are supported, and the input is ", map);
  }
  ASSIGN_OR_RETURN(const std::string mode,
                   node.Word("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"}));
  const Ints pads = node.List("pads", Ints(4));
  if (mode != "NOTSET" && pads != Ints(4))
    return InvalidArgumentError("it has both pads and auto_pad");
  return Attributes{{attr::kStrides, node.List("strides", {1, 1})},
                    {attr::kDilations, node.List("dilations", {1, 1})},
                    {attr::kPads, pads},
                    {attr::kPadding, mode == "SAME_UPPER"   ? Padding::kSameUpper
                                     : mode == "SAME_LOWER" ? Padding::kSameLower
                                                            : Padding::kExplicit}};
}

// Checks `kernel_shape`, and adds the bias.
StatusOr<Node*> FinishConv(Import& node, Node* conv, Node* bias) {
  const Shape& filter = conv->operands[1]->type.shape;
  const Ints taps = node.List("kernel_shape", {});
  const auto agrees = [&](int i) { return filter[2 + i].constant().value_or(taps[i]) == taps[i]; };
  if (!taps.empty() && (taps.size() != 2 || !agrees(0) || !agrees(1))) {
    return InvalidArgumentError("kernel_shape is ", Bracketed(taps), " but the filter is ",
                                Bracketed(filter));
  }
  if (bias == nullptr) return conv;
  conv->type.dtype = DType::kF32;  // The operator rounds once.
  return node.Add(op::kBiasAdd, {conv, bias}, {}, node.dtype());
}

StatusOr<Node*> Conv(Import& node) {
  ASSIGN_OR_RETURN(Attributes attributes, WindowAttributes(node));
  attributes.Set(attr::kGroups, node.Int("group", 1));
  ASSIGN_OR_RETURN(Node * conv, node.Add(op::kConv, {node.inputs[0], node.inputs[1]}, attributes));
  return FinishConv(node, conv, node.Optional(2));
}

// ONNX stores channels before filters.
StatusOr<Node*> FiltersFirst(const Import& node, int64_t groups) {
  const Shape& stored = node.shape(1);
  if (stored.size() != 4 || groups < 1)
    return InvalidArgumentError("it cannot have ", groups, " groups and the filter ",
                                node.inputs[1]->type);
  ASSIGN_OR_RETURN(Node * filter, node.Reshape(node.inputs[1], {groups, stored[0] / groups,
                                                                stored[1], stored[2], stored[3]}));
  ASSIGN_OR_RETURN(filter, node.Transpose(filter, {0, 2, 1, 3, 4}));
  return node.Reshape(filter, {stored[1] * groups, stored[0] / groups, stored[2], stored[3]});
}

// Replaces the padding by what gives a result of this height and width.
Status PadTo(const Ints& sizes, const Node& unpadded, bool upper, Attributes& attributes) {
  if (sizes.size() != 2 && sizes.size() != 4)
    return InvalidArgumentError("output_shape is ", Bracketed(sizes));
  for (int i = 0; i < 2; ++i) {
    const std::optional<int64_t> excess =
        (unpadded.type.shape[2 + i] - sizes.end()[i - 2]).constant();
    if (!excess) return InvalidArgumentError("output_shape needs a map of fixed size");
    const int64_t total = std::max<int64_t>(*excess, 0),
                  near = upper ? total / 2 : total - total / 2;
    Ints& pads = std::get<Ints>(attributes[attr::kPads.name]);
    pads[i] = near;
    pads[2 + i] = total - near;
    int64_t& extra = std::get<Ints>(attributes[attr::kOutputPadding.name])[i];
    extra = SaturatingAdd(extra, total - *excess);
  }
  return {};
}

StatusOr<Node*> ConvTranspose(Import& node) {
  ASSIGN_OR_RETURN(Attributes attributes, WindowAttributes(node));
  const int64_t groups = node.Int("group", 1);
  attributes.Set(attr::kGroups, groups);
  attributes.Set(attr::kOutputPadding, node.List("output_padding", {0, 0}));
  ASSIGN_OR_RETURN(Node * filter, FiltersFirst(node, groups));
  if (const Ints sizes = node.List("output_shape", {}); !sizes.empty()) {
    const bool upper = attributes.get(attr::kPadding) == Padding::kSameUpper;
    attributes.Set(attr::kPadding, Padding::kExplicit);
    attributes.Set(attr::kPads, Ints(4));
    ASSIGN_OR_RETURN(const Node* unpadded,
                     node.Add(op::kConvTranspose, {node.inputs[0], filter}, attributes));
    RETURN_IF_ERROR(PadTo(sizes, *unpadded, upper, attributes));
  }
  ASSIGN_OR_RETURN(Node * conv, node.Add(op::kConvTranspose, {node.inputs[0], filter}, attributes));
  return FinishConv(node, conv, node.Optional(2));
}

StatusOr<Node*> DeformConv(Import& node) {
  ASSIGN_OR_RETURN(Attributes attributes, WindowAttributes(node));
  attributes.Set(attr::kGroups, node.Int("group", 1));
  attributes.Set(attr::kOffsetGroups, node.Int("offset_group", 1));
  std::vector<Node*> operands = {node.inputs[0], node.inputs[1], node.inputs[2]};
  if (node.Optional(4)) operands.push_back(node.inputs[4]);
  ASSIGN_OR_RETURN(Node * conv, node.Add(op::kDeformConv, operands, attributes));
  return FinishConv(node, conv, node.Optional(3));
}

// The inputs are the map, the offsets, the mask if there is one, the filter and perhaps a bias.
StatusOr<Node*> MmcvDeformConv(Import& node, bool masked) {
  const auto pair = [&](const std::string& name, int64_t fallback) {
    return node.List(name, Ints(2, node.Int(name, fallback)));
  };
  // mmcv writes the height's and the width's. mmdeploy writes each twice, for its two ends.
  const Ints sides = pair("padding", 0);
  if (sides.size() != 2 && sides.size() != 4)
    return InvalidArgumentError("padding is ", Bracketed(sides));
  const Ints pads = sides.size() == 2 ? Ints{sides[0], sides[1], sides[0], sides[1]}
                                      : Ints{sides[0], sides[2], sides[1], sides[3]};
  std::vector<Node*> operands = {node.inputs[0], node.inputs[2 + masked], node.inputs[1]};
  if (masked) operands.push_back(node.inputs[2]);
  node.Int("im2col_step", 0);
  node.Int("bias", 0);
  ASSIGN_OR_RETURN(Node * conv, node.Add(op::kDeformConv, operands,
                                         {{attr::kStrides, pair("stride", 1)},
                                          {attr::kDilations, pair("dilation", 1)},
                                          {attr::kPads, pads},
                                          {attr::kGroups, node.Int("groups", 1)},
                                          {attr::kOffsetGroups, node.Int("deform_groups", 1)}}));
  return FinishConv(node, conv, node.Optional(4));
}

template <bool kAverages>
StatusOr<Node*> Pool(Import& node) {
  ASSIGN_OR_RETURN(Attributes attributes, WindowAttributes(node));
  attributes.Set(attr::kKernel, node.List("kernel_shape", {}));
  attributes.Set(attr::kCeil, node.Int("ceil_mode", 0) != 0);
  if (kAverages) attributes.Set(attr::kCountPads, node.Int("count_include_pad", 0) != 0);
  node.Int("storage_order", 0);  // It orders only the indices, which are not supported.
  if (kAverages || SizeOf(node.dtype()) > 1)
    return node.Add(kAverages ? op::kAvgPool : op::kMaxPool, node.inputs, attributes);
  ASSIGN_OR_RETURN(Node * map, node.Add(op::kCast, node.inputs, {}, DType::kF32));
  ASSIGN_OR_RETURN(map, node.Add(op::kMaxPool, {map}, attributes));
  return node.Add(op::kCast, {map}, {}, node.dtype());
}

// A window along one axis is that of a map of one row.
template <StatusOr<Node*> (*kOnMaps)(Import&)>
StatusOr<Node*> OnRowsToo(Import& node) {
  if (node.rank() != 3) return kOnMaps(node);
  std::vector<Node*> inputs = node.inputs;
  for (size_t i = 0; i < std::min<size_t>(inputs.size(), 2); ++i) {
    if (node.rank(i) != 3) return InvalidArgumentError("its filter is ", inputs[i]->type);
    const Shape& shape = node.shape(i);
    ASSIGN_OR_RETURN(inputs[i], node.Reshape(inputs[i], {shape[0], shape[1], 1, shape[2]}));
  }
  onnx::NodeProto proto = node.proto;
  for (Import::Proto& attribute : proto.attribute) {
    node.Read(attribute.name, static_cast<Import::Proto::AttributeType>(attribute.type));
    Ints& list = attribute.ints;
    if (attribute.name == "pads" && list.size() == 2) list = {0, list[0], 0, list[1]};
    if (list.size() == 1) list.insert(list.begin(), attribute.name == "output_padding" ? 0 : 1);
  }
  Import wide(proto, inputs, node.state);
  ASSIGN_OR_RETURN(Node * map, kOnMaps(wide));
  RETURN_IF_ERROR(wide.CheckAllRead());
  return node.Reshape(map, Reduced(map->type.shape, {2}, false));
}

// Before opset 9 they are an attribute.
StatusOr<Node*> ScalesOf(Import& node) {
  if (node.opset >= 9)
    return node.Optional(node.opset <= 10 || node.proto.op_type == "Upsample" ? 1 : 2);
  const Import::Proto* listed = node.Read("scales", Import::Proto::FLOATS);
  if (listed == nullptr) return nullptr;
  return node.state.Constant({.data_type = onnx::TensorProto::FLOAT,
                              .dims = {std::ssize(listed->floats)},
                              .float_data = listed->floats});
}

// Times element `i` of `factors`, in fp32, and rounded down.
StatusOr<Dim> ScaledExtent(const Import& node, const Dim& extent, Node* factors, size_t i) {
  ExtentFolder& known = node.state.extents;
  if (const std::optional<int64_t> bits = known.Floats(*factors)->at(i).constant()) {
    const float factor = dim::FloatOf(*bits);
    if (std::isnormal(factor) && factor > 0) return Scaled(extent, factor);
    return InvalidArgumentError("it cannot scale an extent of ", extent, " by ", factor);
  }
  ASSIGN_OR_RETURN(Node * factor, node.Slice(factors, 0, i, 1));
  ASSIGN_OR_RETURN(Node * size, known.Make({extent}, {1}, DType::kF32));
  ASSIGN_OR_RETURN(size, node.Add(op::kMul, {size, factor}));
  ASSIGN_OR_RETURN(size, node.Add(op::kCast, {size}, {}, DType::kI64));
  if (const std::optional<Shape> whole = KnownElements(*size)) return whole->front();
  return InvalidArgumentError("its scales take too many steps to compute");
}

// The `shape` and `scales` of a resize.
StatusOr<Attributes> ResizeSizes(Import& node) {
  ASSIGN_OR_RETURN(const Ints axes,
                   NormalAxes(node.List("axes", AllAxes(node.rank())), node.rank()));
  ASSIGN_OR_RETURN(Node * factors, ScalesOf(node));
  const auto given = [](const Node* list) { return list && Product(list->type.shape) != 0; };
  const bool sized = given(node.Optional(3));
  if (sized == given(factors)) return InvalidArgumentError("it needs either scales or sizes");
  if (Product((sized ? node.inputs[3] : factors)->type.shape) != std::ssize(axes))
    return InvalidArgumentError("it needs ", axes.size(), " scales or sizes");
  Shape shape = node.shape();
  if (sized) {
    ASSIGN_OR_RETURN(const Shape sizes, node.Extents(3));
    for (size_t i = 0; i < axes.size(); ++i) shape[axes[i]] = sizes[i];
    return Attributes{{attr::kShape, shape}, {attr::kScales, {}}};
  }
  const std::optional<Shape> listed = node.state.extents.Floats(*factors);
  if (!listed)
    return InvalidArgumentError("its scales must be fp32 that follow from constants and shapes");
  Shape bits(shape.size(), dim::BitsOf(1));
  for (size_t i = 0; i < axes.size(); ++i) {
    bits[axes[i]] = (*listed)[i];
    ASSIGN_OR_RETURN(shape[axes[i]], ScaledExtent(node, shape[axes[i]], factors, i));
  }
  if (!IsConstant(bits))
    return Attributes{{attr::kShape, shape}, {attr::kScales, {}}, {attr::kScaleBits, bits}};
  return Attributes{{attr::kShape, shape},
                    {attr::kScales, ListOf(Evaluate(bits, {}), dim::FloatOf)}};
}

// Whether it holds a quantiser's levels.
bool IsQuantised(const Node& map) {
  const Node* at = &map;
  while (at->is(OpKind::kView) || at->is(op::kCast, op::kMaxPool, op::kPad, op::kResize))
    at = &at->data();
  return at->is(op::kQuantize);
}

// For `Upsample` too.
StatusOr<Node*> Resize(Import& node) {
  ASSIGN_OR_RETURN(Attributes attributes, ResizeSizes(node));
  ASSIGN_OR_RETURN(const std::string mode, node.Word("mode", {"nearest", "linear", "cubic"}));
  ASSIGN_OR_RETURN(
      std::string rounding,
      node.Word("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}));
  ASSIGN_OR_RETURN(std::string coordinates,
                   node.Word("coordinate_transformation_mode",
                             {"half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners",
                              "half_pixel_symmetric", "tf_half_pixel_for_nn"}));
  RETURN_IF_ERROR(node.Word("keep_aspect_ratio_policy", {"stretch"}).status());
  if (node.Int("antialias", 0) != 0) return InvalidArgumentError("antialias is not supported");
  node.Float("extrapolation_value", 0);  // It matters only to crops.
  const float steepness = node.Float("cubic_coeff_a", -0.75f);
  if (node.Int("exclude_outside", 0) != 0 && mode == "cubic")
    return InvalidArgumentError("exclude_outside is not supported");
  // Up to opset 10 the positions are left open. These are ONNX Runtime's.
  const bool old = node.opset <= 10 || node.proto.op_type == "Upsample";
  const Numbers& scales = attributes.get(attr::kScales);
  if (old) {
    coordinates = "asymmetric";
    rounding = !scales.empty() && std::ranges::min(scales) >= 1 ? "floor" : "ceil_if_shrinking";
  }
  attributes.Set(attr::kCoordinates, *FromName(kCoordinateModes, coordinates));
  if (mode == "cubic") return ResizeCubic(node, attributes, steepness);
  attributes.Set(attr::kResizeMode, *FromName(kResizeModes, mode == "linear" ? mode : rounding));
  // PyTorch exports its `nearest` so. Like an old resize, and one whose scales are computed, it
  // keeps ONNX Runtime's fp32 arithmetic.
  const bool from_torch = rounding == "floor" && coordinates == "asymmetric";
  attributes.Set(attr::kExact, mode == "nearest" && !old && !from_torch &&
                                   !attributes.contains(attr::kScaleBits.name));
  if (mode == "nearest" || IsFloat(node.dtype()) || !IsQuantised(*node.inputs[0]))
    return node.Add(op::kResize, {node.inputs[0]}, attributes);
  // ONNX Runtime rounds toward zero, so its rounding errors decide between two levels. Only a
  // quantised map tolerates that.
  ASSIGN_OR_RETURN(Node * map, node.Add(op::kResize, {node.inputs[0]}, attributes, DType::kF32));
  return node.Add(op::kCast, {map}, {}, node.dtype());
}

}  // namespace

OnnxRules WindowRules() {
  return {
      {"Conv",
       {2, 3, OnRowsToo<Conv>, "conv, bias_add", "1-D or 2-D. The weight and bias may be inputs"}},
      {"ConvTranspose",
       {2, 3, OnRowsToo<ConvTranspose>, "conv_transpose, bias_add",
        "1-D or 2-D. `output_shape` needs a map of fixed size"}},
      {"DeformConv", {3, 5, DeformConv, "deform_conv, bias_add", "2-D"}},
      {"mmcv::MMCVDeformConv2d",
       {3, 3, [](Import& node) { return MmcvDeformConv(node, false); }, "deform_conv"}},
      {"mmcv::MMCVModulatedDeformConv2d",
       {4, 5, [](Import& node) { return MmcvDeformConv(node, true); }, "deform_conv, bias_add"}},
      {"MaxPool", {1, 1, OnRowsToo<Pool<false>>, "max_pool", "1-D or 2-D, without the indices"}},
      {"AveragePool", {1, 1, OnRowsToo<Pool<true>>, "avg_pool", "1-D or 2-D"}},
      {"Resize",
       {1, 4, Resize, "resize, gather",
        "Nearest, linear or cubic, with scales or sizes that follow from constants and shapes. No "
        "cropping, antialiasing, `exclude_outside` or aspect-ratio policy"}},
      {"Upsample", {1, 2, Resize, "resize"}},
  };
}

}  // namespace detfuse
