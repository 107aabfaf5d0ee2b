#include "tests/unit/corpus.h"

namespace detfuse {
namespace {

using enum Precision;

// It takes no epilogue.
constexpr char kHandWritten[] = "roi_align_handwritten pointwise";

// Conv, bias and ReLU, with the conv's result also returned so that no sum hides behind a zero.
std::string Conv(std::string_view map, const Ints& filter, std::string_view attributes = "") {
  return Cat("graph @g(%x: f32", map, ") { %w = random 1 0.2 : f32", Bracketed(filter),
             " %b = random 2 0.5 : f32[", filter[0], "] %c = conv(%x, %w) {", attributes,
             "} %0 = bias_add(%c, %b) %y = relu(%0) return %y, %c }");
}

std::string Pool(std::string_view map, std::string_view attributes) {
  return Cat("graph @g(%x: ", map, ") { %0 = max_pool(%x) {", attributes,
             "} %y = tanh(%0) return %y }");
}

std::string Roi(std::string_view map, std::string_view attributes, std::string_view index = "i64") {
  return Cat("graph @g(%x: ", map, ", %boxes: f32[6,4], %batch: ", index,
             "[6]) { %0 = roi_align(%boxes, %batch, %x) {", attributes,
             "} %y = tanh(%0) return %y }");
}

CompileOptions Native(Precision precision) {
  CompileOptions options = At(precision);
  options.native_edges = true;
  return options;
}

std::vector<CorpusCase> Convs() {
  const std::string same = "pads=[1,1,1,1]", plain = Conv("[2,16,9,11]", {24, 16, 3, 3}, same);
  return {
      {"Fp16", {"conv_mma", "conv_winograd"}, plain, At(kFp16)},
      {"Bf16", {"conv_mma", "conv_winograd"}, plain, At(kBf16)},
      {"Tf32", {"conv_mma", "conv_winograd"}, plain, At(kTf32)},
      {"Fp32", {"conv_tiled", "conv_winograd"}, plain},
      {"NativeEdges", {"conv_mma", "conv_winograd"}, plain, Native(kFp16)},
      {"LargeTile",
       {"conv_mma", "conv_winograd"},
       Conv("[n,40,h,w]", {200, 40, 3, 2}, same),
       At(kFp16),
       {{"n", 2}, {"h", 9}, {"w", 8}}},
      {"MediumTile",
       {"conv_mma", "conv_direct"},
       Conv("[n,8,h,w]", {52, 8, 1, 1}),
       At(kFp16),
       {{"n", 3}, {"h", 7}, {"w", 9}}},
      {"MediumTileFp32",
       {"conv_tiled", "conv_packed"},
       Conv("[n,12,9,9]", {70, 12, 1, 3}),
       {},
       {{"n", 3}}},
      {"SmallTile",
       {"conv_mma", "conv_packed", {{"portable", "conv_winograd"}, {"avx2", "conv_winograd"}}},
       Conv("[1,24,9,9]", {65, 24, 2, 2}),
       At(kFp16)},
      {"OneChannelOneFilter", "conv_depthwise", Conv("[1,1,9,9]", {1, 1, 3, 3}), At(kFp16)},
      {"OneChannel", {"conv_mma", "conv_packed"}, Conv("[1,1,9,9]", {7, 1, 3, 3}), At(kFp16)},
      {"OnePixel",
       {"conv_mma", "conv_packed"},
       Conv("[130,10,1,1]", {3, 10, 3, 3}, same),
       At(kFp16)},
      {"Stem",
       {"conv_mma", "conv_packed"},
       Conv("[1,3,21,18]", {32, 3, 7, 7}, "strides=[2,2], pads=[3,3,3,3]"),
       At(kFp16)},
      {"OddChannelsFp32", {"conv_tiled", "conv_packed"}, Conv("[1,7,9,9]", {5, 7, 3, 3})},
      {"Asymmetric",
       {"conv_mma", "conv_packed"},
       Conv("[1,8,12,15]", {8, 8, 2, 3}, "strides=[1,3], dilations=[3,2], pads=[0,4,2,1]"),
       At(kFp16)},
      {"SameLower",
       {"conv_mma", "conv_direct"},
       Conv("[1,8,h,w]", {8, 8, 4, 2}, "strides=[2,3], padding=same_lower"),
       At(kFp16),
       {{"h", 7}, {"w", 10}}},
      {"Grouped",
       {"conv_mma", "conv_packed"},
       Conv("[2,18,6,6]", {30, 6, 3, 3}, "groups=3"),
       At(kFp16)},
      {"GroupedFp32", {"conv_tiled", "conv_packed"}, Conv("[2,9,6,6]", {15, 3, 3, 3}, "groups=3")},
      {"GroupsOfOddChannels",
       {"conv_general", "conv_packed"},
       Conv("[1,6,6,6]", {8, 3, 3, 3}, "groups=2"),
       At(kFp16)},
      {"ChannelMultiplier",
       {"conv_general", "conv_packed"},
       Conv("[1,4,6,6]", {8, 1, 3, 3}, "groups=4")},
      {"Depthwise", "conv_depthwise",
       Conv("[2,20,7,7]", {20, 1, 5, 5}, "groups=20, strides=[2,2], pads=[2,2,2,2]"), At(kFp16)},
      {"DepthwiseRowMajor", "conv_depthwise",
       Conv("[2,5,7,7]", {5, 1, 3, 3}, "groups=5, dilations=[2,1]")},
      {"FilterAtRunTime",
       {"conv_mma", "conv_packed"},
       "graph @g(%x: f32[1,6,5,5], %w: f32[10,6,3,3]) { %y = conv(%x, %w) return %y }",
       At(kFp16)},
  };
}

std::vector<CorpusCase> Others() {
  return {
      {"Pool", "max_pool",
       Pool("f16[2,12,9,8] channels_last", "kernel=[3,3], strides=[2,2], pads=[1,1,1,1]")},
      {"PoolCeil",
       "max_pool",
       Pool("f32[1,3,h,w]", "kernel=[3,2], strides=[2,3], dilations=[1,2], ceil=true"),
       {},
       {{"h", 8}, {"w", 10}}},
      {"PoolWide", "max_pool", Pool("f32[1,4,5,40]", "kernel=[1,33], pads=[0,16,0,16]")},
      {"Roi", "roi_align", Roi("f32[2,24,16,16]", "size=[7,7], ratio=2, aligned=true"), At(kFp16)},
      {"RoiNativeEdges", "roi_align", Roi("f32[2,40,16,16]", "size=[7,7], ratio=2"), Native(kFp16)},
      {"RoiAdaptive", "roi_align", Roi("f32[2,6,16,16]", "size=[2,3], scale=0.8", "i32")},
      {"RoiPastItsTaps", "roi_align", Roi("f32[2,4,90,90]", "size=[1,3], scale=6")},
      {"RoiHighRatio", "roi_align", Roi("f32[2,2,16,16]", "size=[1,1], ratio=19")},
      {"RoiMaxCorner", "roi_align", Roi("bf16[2,8,16,16]", "size=[3,3], mode=max_corner")},
      {"RoiMaxSample", "roi_align", Roi("f32[2,8,16,16]", "size=[3,3], ratio=2, mode=max_sample")},
      {"RoiUnknownChannels", "roi_align", Roi("f32[2,c,16,16]", "size=[2,2]"), {}, {{"c", 7}}},
      {"RoiWide", {kHandWritten, "roi_align"}, Roi("f32[2,2,16,16]", "size=[1,70]")},
      {"RoiHandWrittenMax",
       {kHandWritten, "roi_align"},
       Roi("bf16[2,3,16,16]", "size=[3,3], mode=max_sample", "i32")},
      {"RoiEmptyMap", "roi_align", Roi("f32[2,4,h,16]", "size=[2,2]"), {}, {{"h", 0}}},
      {"EveryPointwiseOp", "pointwise pointwise",
       R"(graph @g(%x: f32[3,5,8], %v: f32[5], %s: f32[1,8]) {
         %a = constant 0.2 : f32[]  %b = constant 0.5 : f32[]
         %p = sigmoid(%v)
         %0 = batch_norm(%x, %v, %v, %v, %p, %a)  %1 = prelu(%0, %s)  %2 = hard_swish(%1)
         %3 = hard_sigmoid(%x, %a, %b)  %4 = div(%2, %3)  %5 = tanh(%4)  %6 = clip(%x, %s, %b)
         %7 = sub(%5, %6)  %8 = mul(%7, %s)  %9 = bias_add(%8, %v)  %10 = relu(%9)  %y = add(%10, %7)
         return %y })"},
      {"Scalar", "pointwise", "graph @g(%x: f32[]) { %y = tanh(%x) return %y }"},
      {"RankEight", "pointwise",
       "graph @g(%x: f32[2,1,3,1,2,1,2,3], %z: f32[2,1,2,1,3,1,3]) { %y = mul(%x, %z) return %y }"},
      {"InputAsOutput", "layout", R"(graph @g(%x: i64[5]) { return %x as "a", %x as "b" })"},
      {"Transpose", "layout",
       "graph @g(%x: f16[3,37,21]) { %y = transpose(%x) {perm=[2,0,1]} return %y }"},
      {"ConcatInPlace",
       {"conv_mma conv_mma", "conv_packed conv_packed"},
       R"(graph @g(%x: f32[1,8,6,6]) {
         %u = random 1 0.3 : f32[3,8,1,1]  %v = random 2 0.3 : f32[16,8,1,1]  %w = random 3 0.3 : f32[8,27,3,3]
         %0 = conv(%x, %u)  %1 = conv(%x, %v)  %2 = concat(%0, %1, %x)  %y = conv(%2, %w)
         return %y })",
       At(kFp16)},
  };
}

// `op` and then tanh.
std::string Then(std::string_view inputs, std::string_view op) {
  return Cat("graph @g(", inputs, ") { ", op, " %y = tanh(%0) return %y }");
}

std::string Transposed(std::string_view map, const Ints& filter, std::string_view attributes) {
  return Then(Cat("%x: f32", map), Cat("%w = random 1 0.2 : f32", Bracketed(filter),
                                       " %0 = conv_transpose(%x, %w) {", attributes, "}"));
}

// Offsets reach three pixels, so that taps leave the map on every side.
std::string Deformable(int channels, int groups, int offset_groups, bool masked) {
  return Then(Cat("%x: f32[2,", channels, ",6,7], %d: f32[2,", 18 * offset_groups, ",6,7]",
                  masked ? Cat(", %m: f32[2,", 9 * offset_groups, ",6,7]") : ""),
              Cat("%w = random 1 0.2 : f32[", 10 * groups, ",", channels / groups,
                  ",3,3] %far = constant 3 : f32[] %o = mul(%d, %far) %0 = deform_conv(%x, %w, %o",
                  masked ? ", %m" : "", ") {pads=[1,1,1,1], groups=", groups,
                  ", offset_groups=", offset_groups, "}"));
}

std::vector<CorpusCase> Products() {
  const std::string doubling = Transposed("[2,16,5,7]", {24, 16, 2, 2}, "strides=[2,2]");
  const std::string excite = R"(graph @g(%x: f32[2,24,5,6] channels_last) {
    %w = random 1 0.2 : f32[20,24,1,1]
    %0 = reduce(%x) {axes=[2,3]}  %1 = sigmoid(%0)  %2 = mul(%x, %1)  %y = conv(%2, %w)
    return %y })";
  const std::string siblings = R"(graph @g(%x: f32[1,16,7,9]) {
    %u = random 1 0.2 : f32[3,16,3,3]  %v = random 2 0.2 : f32[12,16,3,3]  %w = random 3 0.2 : f32[17,16,3,3]
    %0 = conv(%x, %u)  %a = sigmoid(%0)  %b = conv(%x, %v)  %1 = conv(%x, %w)  %c = relu(%1)
    return %a, %b, %c })";
  const std::string unknown = Then("%a: f32[n,m,k], %b: f32[n,k,p]", "%0 = matmul(%a, %b)");
  return {
      {"Transposed", {"conv_mma", "conv_packed"}, doubling, At(kFp16)},
      {"TransposedFp32", {"conv_tiled", "conv_packed"}, doubling},
      {"TransposedOverlapping",
       {"conv_mma", "conv_direct"},
       Transposed("[1,8,h,w]", {8, 8, 4, 3},
                  "strides=[2,3], dilations=[1,2], pads=[1,0,2,1], output_padding=[1,0]"),
       At(kFp16),
       {{"h", 4}, {"w", 5}}},
      {"TransposedWithGaps",
       {"conv_tiled", "conv_packed"},
       Transposed("[1,4,3,3]", {5, 4, 1, 2}, "strides=[3,4]")},
      {"TransposedDepthwise",
       {"conv_general", "conv_depthwise"},
       Transposed("[1,5,4,4]", {5, 1, 4, 4}, "groups=5, strides=[2,2], pads=[1,1,1,1]")},
      {"Deformable",
       {"pointwise conv_mma", "pointwise conv_packed"},
       Deformable(16, 1, 1, false),
       At(kFp16)},
      {"DeformableModulated",
       {"pointwise conv_mma", "pointwise conv_packed"},
       Deformable(24, 2, 3, true),
       At(kFp16)},
      {"DeformableFp32",
       {"pointwise conv_tiled", "pointwise conv_packed"},
       Deformable(6, 1, 2, true)},
      {"DeformableOddGroups",
       {"pointwise conv_general", "pointwise conv_packed"},
       Deformable(6, 1, 2, true),
       At(kFp16)},
      {"Prologue", {"reduce conv_mma", "reduce conv_packed"}, excite, At(kFp16)},
      {"PrologueFp32", {"reduce conv_tiled", "reduce conv_packed"}, excite},
      {"Siblings",
       {"conv_mma", "conv_packed", {{"portable", "conv_winograd"}, {"avx2", "conv_winograd"}}},
       siblings,
       At(kFp16)},
      {"SiblingsFp32",
       {"conv_tiled", "conv_packed", {{"portable", "conv_winograd"}, {"avx2", "conv_winograd"}}},
       siblings},
      {"MatMul",
       {"conv_mma", "conv_packed"},
       Then("%x: f32[rois,40]", "%w = random 1 0.2 : f32[40,21] %0 = matmul(%x, %w)"),
       At(kFp16),
       {{"rois", 70}}},
      {"MatMulOfTwoInputs",
       {"conv_tiled", "conv_packed"},
       Then("%a: f32[3,5,6], %b: f32[1,3,6,7]", "%0 = matmul(%a, %b)")},
      {"MatMulOfUnknownSizes",
       {"conv_tiled", "conv_packed"},
       unknown,
       {},
       {{"n", 2}, {"m", 70}, {"k", 19}, {"p", 68}}},
      {"MatMulOfUnknownSizesTf32",
       {"conv_mma", "conv_packed"},
       unknown,
       At(kTf32),
       {{"n", 3}, {"m", 1}, {"k", 1101}, {"p", 4}}},
      {"MatMulOfTinyMatrices",
       "conv_general",
       Then("%a: f32[n,2,4,k], %b: f32[2,k,4]", "%0 = matmul(%a, %b)"),
       {},
       {{"n", 3}, {"k", 5}}},
      {"Attention",
       {"conv_mma softmax conv_mma", "conv_packed softmax conv_packed"},
       R"(graph @g(%q: f32[n,3,m,16], %k: f32[n,3,16,p], %v: f32[n,3,p,16], %mask: f32[n,1,m,p]) {
         %0 = matmul(%q, %k)  %1 = add(%0, %mask)  %2 = softmax(%1) {axes=[3]}  %y = matmul(%2, %v)
         return %y })",
       At(kFp16),
       {{"n", 2}, {"m", 9}, {"p", 37}}},
      {"UpsampleAndAdd",
       {"conv_mma", "conv_packed"},
       R"(graph @g(%x: f32[1,8,7,9], %top: f32[1,16,4,5]) {
         %w = random 1 0.2 : f32[16,8,1,1]
         %0 = conv(%x, %w)  %1 = resize(%top) {shape=[1,16,7,9]}  %y = add(%0, %1)
         return %y })",
       At(kFp16)},
  };
}

std::vector<CorpusCase> Rows() {
  const auto of = [](std::string_view type, std::string_view op) {
    return Then(Cat("%x: ", type), Cat("%0 = ", op));
  };
  const std::string pool = "avg_pool(%x) {kernel=[3,3], strides=[2,2], pads=[1,1,1,1], ceil=true";
  return {
      {"AvgPool", "avg_pool", of("f16[2,12,8,8] channels_last", pool + "}")},
      {"AvgPoolCountingPads", "avg_pool", of("f32[1,3,8,9]", pool + ", count_pads=true}")},
      {"GlobalMean", "reduce", of("f16[2,20,7,9] channels_last", "reduce(%x) {axes=[2,3]}")},
      {"MaxOfRows", "reduce", of("f32[5,301]", "reduce(%x) {axes=[1], mode=max}")},
      {"MinOfColumns", "reduce", of("f32[37,2,6]", "reduce(%x) {axes=[0], mode=min}")},
      {"LongMean", {"reduce reduce", "reduce"}, of("f32[150001]", "reduce(%x) {axes=[0]}")},
      {"EmptySum", "reduce", of("f32[3,n]", "reduce(%x) {axes=[1], mode=sum}"), {}, {{"n", 0}}},
      {"Softmax", "softmax", of("f32[rois,91]", "softmax(%x) {axes=[1]}"), {}, {{"rois", 19}}},
      {"SoftmaxOverChannels", "softmax", of("f16[2,5,4,8]", "softmax(%x) {axes=[1]}")},
      {"GroupNorm", "group_norm", of("f16[2,32,5,6] channels_last", "group_norm(%x) {groups=4}")},
      {"InstanceNorm", "group_norm", of("f32[2,3,5,7]", "group_norm(%x)")},
      {"GroupNormInTwoLaunches",
       {"group_norm group_norm", "group_norm"},
       of("f32[1,16,h,w] channels_last", "group_norm(%x) {groups=2}"),
       {},
       {{"h", 23}, {"w", 29}}},
      {"Bilinear", "pointwise",
       of("f16[1,8,3,5] channels_last",
          "resize(%x) {shape=[1,8,7,8], mode=linear, coordinates=half_pixel}")},
      {"NearestAlongTheRun", "pointwise", of("f32[2,7]", "resize(%x) {shape=[2,16]}")},
      {"PadAndCrop", "pointwise",
       of("f32[3,4,6]", "pad(%x) {before=[0,5,-1], after=[1,2,3], mode=reflect}")},
      {"ReflectOneElement", "pointwise",
       of("f32[1]", "pad(%x) {before=[0], after=[9], mode=reflect}")},
      {"WrapOneElement", "pointwise", of("f32[1]", "pad(%x) {before=[4], after=[5], mode=wrap}")},
      {"Integers", "pointwise", R"(graph @g(%x: i64[9], %z: i32[9]) {
         %large = constant 9007199254740993 : i64[]  %odd = constant -7 : i64[]
         %0 = add(%x, %large)  %1 = mod(%0, %odd)  %2 = div(%0, %z)  %3 = less(%z, %x)
         %y = where(%3, %1, %2)
         return %y, %0, %3 })"},
      {"Quantiser", "pointwise", R"(graph @g(%x: f32[3,33]) {
         %s = constant 0.005 : f32[]  %zero = constant 3 : i8[]
         %low = constant -128 : f32[]  %high = constant 127 : f32[]
         %q = quantize(%x, %s, %zero, %low, %high) : i8[3,33]  %y = dequantize(%q, %s, %zero)
         return %q, %y })"},
  };
}

std::vector<CorpusCase> Poolers() {
  const auto pyramid = [](int channels, std::string_view how = "ratio=2", int length = 4) {
    return Then(Cat("%p: f32[2,", channels, ",16,16], %q: f32[2,", channels, ",8,8], %r: f32[2,",
                    channels, ",4,4], %boxes: f32[rois,", length, "], %batch: i64[rois]"),
                Cat("%0 = roi_align(%boxes, %batch, %p, %q, %r) {size=[3,4], ", how,
                    ", scales=[1,0.5,0.25], areas=[60,140]}"));
  };
  const auto rotated = [](std::string_view map, std::string_view how) {
    return Then(Cat("%x: ", map, ", %boxes: f32[3,5], %batch: i64[3]"),
                Cat("%0 = roi_align(%boxes, %batch, %x) {rotated=true, ", how, "}"));
  };
  const std::string by_level = Cat("roi_align_handwritten roi_align_handwritten ", kHandWritten);
  const std::string sensitive = Roi("f32[2,18,16,16]", "size=[2,3], position_sensitive=true");
  CompileOptions unfused;
  unfused.fuse = false;
  return {
      {"Pyramid", "roi_align", pyramid(16), At(kFp16), {{"rois", 20}}},
      {"PyramidHandWritten", {by_level, "roi_align"}, pyramid(3), {}, {{"rois", 20}}},
      {"PositionSensitive", {"roi_align", kHandWritten}, sensitive},
      {"PositionSensitiveHandWritten", kHandWritten, sensitive, unfused},
      {"RotatedPyramid",
       "roi_align",
       pyramid(16, "rotated=true, ratio=2, aligned=true", 5),
       At(kFp16),
       {{"rois", 20}}},
      {"RotatedPyramidHandWritten",
       by_level.c_str(),
       pyramid(3, "rotated=true", 5),
       unfused,
       {{"rois", 20}}},
      {"RotatedAdaptive", "roi_align",
       rotated("f32[2,20,9,16] channels_last", "size=[2,3], scale=1.5, angle_scale=-1")},
      {"RotatedOnALargeMap", "roi_align",
       rotated("f32[2,18,90,100]", "size=[2,7], ratio=3, aligned=true")},
      {"RoiPoolPyramid",
       "roi_align",
       pyramid(16, "roi_pool=torchvision"),
       At(kFp16),
       {{"rois", 20}}},
      {"RoiPoolPyramidHandWritten",
       by_level.c_str(),
       pyramid(3, "roi_pool=mmcv"),
       unfused,
       {{"rois", 20}}},
      {"RoiPoolUnrounded", "roi_align",
       Roi("f32[2,20,9,16] channels_last", "size=[7,2], scale=0.7, roi_pool=mmcv")},
      {"RoiPoolOnALargeMap", "roi_align",
       Roi("f32[2,18,150,160]", "size=[3,7], roi_pool=torchvision")},
  };
}

// Sizes at which the CPU's tiles, panels, blocks and slices end.
std::vector<CorpusCase> CpuEdges() {
  const auto winograd = [](const char* name, std::string text, Bindings sizes = {}) {
    return CorpusCase{name, {"conv_tiled", "conv_winograd"}, std::move(text), {}, std::move(sizes)};
  };
  const auto packed = [](const char* name, std::string text, Bindings sizes = {}) {
    return CorpusCase{name, {"conv_tiled", "conv_packed"}, std::move(text), {}, std::move(sizes)};
  };
  const auto direct = [](const char* name, std::string text, Bindings sizes = {}) {
    return CorpusCase{name, {"conv_tiled", "conv_direct"}, std::move(text), {}, std::move(sizes)};
  };
  const std::string same = "pads=[1,1,1,1]";
  const std::string residual = R"(graph @g(%x: f32[2,32,h,w]) {
    %w = random 1 0.1 : f32[32,32,3,3]  %v = random 2 0.1 : f32[32,32,1,1]
    %0 = conv(%x, %w) {pads=[1,1,1,1]}  %1 = relu(%0)  %2 = conv(%1, %v)  %y = add(%2, %x)
    return %y })";
  const Kernels both("conv_tiled conv_tiled", "conv_winograd conv_direct");
  return {
      winograd("Winograd", Conv("[2,35,23,18]", {41, 35, 3, 3}, same)),
      {"WinogradInRegisters", both, residual, {}, {{"h", 9}, {"w", 37}}},
      {"WinogradOnOnePixel", both, residual, {}, {{"h", 1}, {"w", 1}}},
      winograd("WinogradUnevenPadding", Conv("[1,48,h,w]", {48, 48, 3, 3}, "pads=[0,4,2,1]"),
               {{"h", 6}, {"w", 5}}),
      winograd("WinogradFiveByFive", Conv("[1,48,12,13]", {48, 48, 5, 5}, "pads=[2,2,2,2]")),
      winograd("WinogradAlongRows", Conv("[1,96,9,17]", {96, 96, 1, 7}, "pads=[0,3,0,3]")),
      winograd("WinogradDownColumns", Conv("[1,96,17,9]", {96, 96, 7, 1}, "pads=[3,0,3,0]")),
      winograd("WinogradWithAStride",
               Conv("[1,64,h,w]", {96, 64, 3, 3}, "strides=[2,2], pads=[1,1,1,1]"),
               {{"h", 9}, {"w", 12}}),
      {"InvertedResidual",
       {"conv_tiled conv_depthwise conv_tiled", "conv_chain"},
       R"(graph @g(%x: f32[1,8,h,w]) {
         %u = random 1 0.3 : f32[40,8,1,1]  %v = random 2 0.3 : f32[40,1,3,3]  %w = random 3 0.3 : f32[8,40,1,1]
         %0 = conv(%x, %u)  %1 = relu(%0)  %2 = conv(%1, %v) {groups=40, pads=[1,1,1,1]}  %3 = relu(%2)
         %4 = conv(%3, %w)  %y = add(%4, %x)  return %y })",
       {},
       {{"h", 5}, {"w", 19}}},
      {"IntegerConv", "conv_integer", R"(graph @g(%x: u8[1,2,5,6]) {
         %w = constant [127, -128, 5, 90, -77, 127, 3, -128] : i8[1,2,2,2]  %zero = constant 200 : u8[]
         %y = integer_conv(%x, %w, %zero) {pads=[1,0,0,1]}  return %y })"},
      {"FilterCountAtRunTime",
       {"conv_tiled", "conv_packed"},
       Then("%a: f32[9,150], %b: f32[150,p]", "%0 = matmul(%a, %b)"),
       {},
       {{"p", 76}}},
      packed("DeepProduct", Conv("[5,301,3,4]", {70, 301, 3, 3})),
      direct("ManyBlocks", Conv("[3,5,h,w]", {19, 5, 2, 2}, "strides=[1,2]"),
             {{"h", 17}, {"w", 35}}),
      direct("WideStrides", Conv("[1,3,9,90]", {16, 3, 3, 3}, "strides=[2,5], pads=[1,1,1,1]")),
      packed("EmptyMapInItsPadding", Conv("[1,4,h,3]", {8, 4, 1, 1}, same), {{"h", 0}}),
      {"DepthwiseInStretches", "conv_depthwise",
       Conv("[1,1030,2,19]", {1030, 1, 3, 3}, "groups=1030, pads=[1,1,1,1]")},
      {"Functions", "pointwise pointwise pointwise pointwise", R"(graph @g(%x: f32[700]) {
         %wide = constant 100 : f32[]  %0 = mul(%x, %wide)  %e = exp(%0)  %l = log(%e)  %m = log(%x)  %b = log2(%x)
         %t = tanh(%0)  %s = sigmoid(%0)  %r = round(%0)  %f = floor(%0)  %q = sqrt(%x)  %i = cast(%0) : i8[700]
         return %e, %l, %m, %b, %t, %s, %r, %f, %q, %i })"},
  };
}

// `selection_test.cc` has their ties and edges.
std::vector<CorpusCase> Selections() {
  return {
      {"Ranks", "arg_max top_k", R"(graph @g(%x: f16[2,40,70]) {
         %best = arg_max(%x) {axis=1}  %few = top_k(%x) {axis=2, count=5}  return %best, %few })"},
      {"Counts", "nonzero nms nms_pack",
       R"(graph @g(%mask: bool[5,9], %x: f32[2,70,4], %scores: f32[2,3,70]) {
         %iou = constant 0.3 : f32[]  %set = nonzero(%mask) {count=j}
         %kept = nms(%x, %scores, %iou) {count=k}  return %set, %kept })"},
  };
}

}  // namespace

std::vector<CorpusCase> AllCases() {
  std::vector<CorpusCase> all;
  for (const auto& cases :
       {Convs(), Others(), Products(), Rows(), Poolers(), Selections(), CpuEdges()})
    all.insert(all.end(), cases.begin(), cases.end());
  return all;
}

}  // namespace detfuse
