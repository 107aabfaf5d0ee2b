#include "ir/text.h"

#include <random>

#include "absl/strings/str_replace.h"
#include "ops/ops.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using testing::HasSubstr;

constexpr char kText[] = R"(dfir 1
graph @"a b"(%"in\"put": f16[n,8,h,w] channels_last, %boxes: f32[r,4], %batch: i64[r]) {
  %c = constant [1e-45, -0, inf, nan] : f32[4]
  %w = constant [1, 2, 3, 4, 5, 6, 7, 8] : f16[1,8,1,1]
  group conv_mma lanes(8, 1) {
    %0 = conv(%"in\"put", %w) {strides=[2,1]} : f16[n,1,(h+1)/2,w] from "/stem\n"
    %1 = mul(%0, %c) : f16[n,1,(h+1)/2,4]
  }
  %2 = roi_align(%boxes, %batch, %1) {size=[2,2], scale=0.1, mode=max_corner} : f32[r,1,2,2]
  return %2 as "out", %c
}
)";

std::string Reprint(std::string_view text) {
  WeightFile weights("unused");
  return Print(ParseGraph(text), weights);
}

TEST(Text, PrintsAsItWasRead) { EXPECT_EQ(Reprint(kText), kText); }

TEST(Text, ReadsCrlfAndAByteOrderMark) {
  EXPECT_EQ(Reprint("\xef\xbb\xbf// note\r\n" + absl::StrReplaceAll(kText, {{"\n", "\r\n"}})),
            kText);
}

TEST(Text, RefusesEveryPrefixWithAPosition) {
  const std::string_view whole = kText;
  for (size_t size = 0; size + 1 < whole.size(); ++size) {
    EXPECT_THAT(ErrorOf(Parse(whole.substr(0, size), Ops())),
                testing::ContainsRegex("^[0-9]+:[0-9]+: "))
        << size;
  }
}

TEST(Text, WhateverSurvivesDamageCompilesOrIsRefused) {
  const std::string whole = kText;
  CompileOptions options;
  options.source_only = true;
  std::mt19937 random(1);
  int parsed = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    std::string text = whole;
    const size_t at = random() % text.size();
    text.replace(at, random() % 3, whole.substr(random() % whole.size(), random() % 4));
    const StatusOr<Graph> graph = Parse(text, Ops());
    if (!graph.ok()) continue;
    ++parsed;
    ASSERT_NE(Compile(*graph, options).status().code(), StatusCode::kInternal) << text;
  }
  EXPECT_GT(parsed, 100);
}

TEST(Text, RefusesDeepNestingQuickly) {
  EXPECT_THAT(ErrorOf(Parse("graph @g(%x: f32[" + std::string(100000, '(') + "n", Ops())),
              HasSubstr("1:"));
}

TEST(Safetensors, KeepsTypesShapesAndBits) {
  const NamedTensors tensors = {{"a \"b\"", Must(Convert(Floats({2, 1}, {1, -2}), DType::kBF16))},
                                {"empty", Floats({0}, {})},
                                {"i", Indices({INT64_MIN})}};
  const std::string bytes = Must(EncodeSafetensors(tensors));
  const NamedTensors back = Must(DecodeSafetensors(bytes));
  ASSERT_EQ(back.size(), tensors.size());
  for (const auto& [name, tensor] : tensors) {
    EXPECT_EQ(back.at(name).dtype, tensor.dtype);
    EXPECT_EQ(back.at(name).shape, tensor.shape);
    EXPECT_EQ(Must(ToBytes(back.at(name))), Must(ToBytes(tensor)));
  }
  for (size_t size = 0; size < bytes.size(); ++size)
    EXPECT_FALSE(DecodeSafetensors(bytes.substr(0, size)).ok()) << size;
}

TEST(Safetensors, RefusesNumbersThatAreNoIntegers) {
  for (const char* fields :
       {R"("shape":[1.5],"data_offsets":[0,1])", R"("shape":[1],"data_offsets":[0,9e99])"}) {
    const std::string header = Cat(R"({"w":{"dtype":"U8",)", fields, "}}");
    const std::string bytes = Cat(static_cast<char>(header.size()), std::string(7, 0), header, "x");
    EXPECT_THAT(ErrorOf(DecodeSafetensors(bytes)), HasSubstr("of \"w\" must hold integers"));
  }
}

}  // namespace
}  // namespace detfuse
