// Handles for the ops and attributes that C++ names, so that a misspelt one does not compile.
// `ops.md` in the manual says what each means.
#pragma once

#include "ir/op.h"
#include "ops/device/axis_sampling.cuh"
#include "runtime/device/roi_sampling.cuh"

namespace detfuse {
namespace op {

inline constexpr OpId kAbs("abs"), kAdd("add"), kAffineGroupNorm("affine_group_norm"),
    kAvgPool("avg_pool"), kBatchedConv("batched_conv"), kBatchNorm("batch_norm"),
    kBiasAdd("bias_add"), kCast("cast"), kCeil("ceil"), kClip("clip"), kConcat("concat"),
    kConv("conv"), kConvTranspose("conv_transpose"), kCopy("copy"), kDeformConv("deform_conv"),
    kDequantize("dequantize"), kDiv("div"), kElu("elu"), kEqual("equal"), kErf("erf"), kExp("exp"),
    kExpand("expand"), kExtents("extents"), kFloor("floor"), kGelu("gelu"), kGeluTanh("gelu_tanh"),
    kGroupNorm("group_norm"), kHardSigmoid("hard_sigmoid"), kHardSwish("hard_swish"),
    kLayerNorm("layer_norm"), kLess("less"), kLessEqual("less_equal"), kLog("log"), kLog2("log2"),
    kMatMul("matmul"), kMax("max"), kMaxPool("max_pool"), kMin("min"), kMish("mish"), kMod("mod"),
    kMul("mul"), kNeg("neg"), kPad("pad"), kPrelu("prelu"), kQuantize("quantize"),
    kReduce("reduce"), kRelu("relu"), kReshape("reshape"), kResize("resize"),
    kRoiAlign("roi_align"), kRound("round"), kSigmoid("sigmoid"), kSlice("slice"),
    kSoftmax("softmax"), kSoftplus("softplus"), kSqrt("sqrt"), kSub("sub"),
    kTakeChannels("take_channels"), kTanh("tanh"), kTranspose("transpose"), kWhere("where");
inline constexpr OpId kIntegerConv("integer_conv");

}  // namespace op

enum class Padding { kExplicit, kSameUpper, kSameLower };
inline constexpr Named<Padding> kPaddings[] = {{Padding::kExplicit, "explicit"},
                                               {Padding::kSameUpper, "same_upper"},
                                               {Padding::kSameLower, "same_lower"}};

enum class ReduceMode { kMean, kSum, kMax, kMin };
inline constexpr Named<ReduceMode> kReduceModes[] = {{ReduceMode::kMean, "mean"},
                                                     {ReduceMode::kSum, "sum"},
                                                     {ReduceMode::kMax, "max"},
                                                     {ReduceMode::kMin, "min"}};

enum class LevelRule { kAreas, kTorchvision, kDetectron2, kMmdet };
inline constexpr Named<LevelRule> kLevelRules[] = {{LevelRule::kAreas, "areas"},
                                                   {LevelRule::kTorchvision, "torchvision"},
                                                   {LevelRule::kDetectron2, "detectron2"},
                                                   {LevelRule::kMmdet, "mmdet"}};

enum class NegativeArea { kZeros, kFirstMap };
inline constexpr Named<NegativeArea> kNegativeAreas[] = {{NegativeArea::kZeros, "zeros"},
                                                         {NegativeArea::kFirstMap, "first_map"}};

inline constexpr Named<roi::Mode> kRoiModes[] = {{roi::Mode::kAverage, "avg"},
                                                 {roi::Mode::kMaxSample, "max_sample"},
                                                 {roi::Mode::kMaxCorner, "max_corner"}};

inline constexpr Named<sampling::Rule> kPadModes[] = {{sampling::Rule::kConstant, "constant"},
                                                      {sampling::Rule::kEdge, "edge"},
                                                      {sampling::Rule::kReflect, "reflect"},
                                                      {sampling::Rule::kWrap, "wrap"}};

inline constexpr Named<sampling::Rule> kResizeModes[] = {
    {sampling::Rule::kFloor, "floor"},
    {sampling::Rule::kCeil, "ceil"},
    {sampling::Rule::kRoundPreferFloor, "round_prefer_floor"},
    {sampling::Rule::kRoundPreferCeil, "round_prefer_ceil"},
    {sampling::Rule::kCeilIfShrinking, "ceil_if_shrinking"},
    {sampling::Rule::kLinear, "linear"}};

inline constexpr Named<sampling::Coordinates> kCoordinateModes[] = {
    {sampling::Coordinates::kAsymmetric, "asymmetric"},
    {sampling::Coordinates::kHalfPixel, "half_pixel"},
    {sampling::Coordinates::kPytorchHalfPixel, "pytorch_half_pixel"},
    {sampling::Coordinates::kAlignCorners, "align_corners"},
    {sampling::Coordinates::kHalfPixelSymmetric, "half_pixel_symmetric"},
    {sampling::Coordinates::kTfHalfPixel, "tf_half_pixel_for_nn"},
    {sampling::Coordinates::kPytorchAsymmetric, "pytorch_asymmetric"}};

namespace attr {

inline constexpr AttributeId<bool> kAligned{"aligned"}, kCeil{"ceil"}, kCountPads{"count_pads"},
    kExact{"exact"}, kPositionSensitive{"position_sensitive"}, kTf32{"tf32"};
inline constexpr AttributeId<int64_t> kAxis{"axis"}, kCanonicalLevel{"canonical_level"},
    kGroups{"groups"}, kOffsetGroups{"offset_groups"}, kRatio{"ratio"}, kStep{"step"};
inline constexpr AttributeId<float> kCanonicalSize{"canonical_size"}, kEpsilon{"epsilon"},
    kFinestSize{"finest_size"}, kScale{"scale"}, kValue{"value"};
inline constexpr AttributeId<Ints> kAxes{"axes"}, kDilations{"dilations"}, kKernel{"kernel"},
    kLevelRange{"level_range"}, kOutputPadding{"output_padding"}, kPads{"pads"}, kPerm{"perm"},
    kRange{"range"}, kSize{"size"}, kStrides{"strides"};
inline constexpr AttributeId<Numbers> kAreas{"areas"}, kScales{"scales"};
inline constexpr AttributeId<Dim> kCount{"count"}, kStart{"start"};
inline constexpr AttributeId<Shape> kAfter{"after"}, kBefore{"before"}, kShape{"shape"},
    kValues{"values"};
inline constexpr AttributeId<Padding> kPadding{"padding", kPaddings};
inline constexpr AttributeId<ReduceMode> kReduceMode{"mode", kReduceModes};
inline constexpr AttributeId<LevelRule> kLevels{"levels", kLevelRules};
inline constexpr AttributeId<NegativeArea> kNegativeArea{"negative_area", kNegativeAreas};
inline constexpr AttributeId<roi::Mode> kRoiMode{"mode", kRoiModes};
inline constexpr AttributeId<sampling::Rule> kPadMode{"mode", kPadModes},
    kResizeMode{"mode", kResizeModes};
inline constexpr AttributeId<sampling::Coordinates> kCoordinates{"coordinates", kCoordinateModes};

}  // namespace attr
}  // namespace detfuse
