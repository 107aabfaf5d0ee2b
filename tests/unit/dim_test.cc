#include "runtime/dim.h"

#include <cmath>
#include <random>

#include "ir/type_parser.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using enum Condition::Relation;

// An expression, and its value as plain arithmetic gives it.
std::pair<Dim, int64_t> RandomExpression(std::mt19937& random, const Bindings& symbols, int depth) {
  const int64_t number = static_cast<int64_t>(random() % 17) - 8;
  if (depth == 0) {
    const std::string name = random() % 2 == 0 ? "a" : "b";
    if (random() % 3 == 0) return {number, number};
    return {Dim::Symbol(name), symbols.at(name)};
  }
  const auto [p, x] = RandomExpression(random, symbols, depth - 1);
  const auto [q, y] = RandomExpression(random, symbols, random() % depth);
  const int64_t divisor = std::abs(number) + 1;
  const std::pair<Dim, int64_t> choices[] = {
      {p + q, x + y},
      {p - q, x - y},
      {p * q, x * y},
      {p / divisor, (x - (x % divisor + divisor) % divisor) / divisor},
      {Scale(p, 0.65f, false), std::floor(static_cast<float>(x) * 0.65f)},
      {Scale(p, 1e-3f, true), std::floor(static_cast<float>(x) / 1e-3f)},
      {Min(p, q), std::min(x, y)},
      {Max(p, q), std::max(x, y)}};
  return choices[random() % std::size(choices)];
}

TEST(Dim, SimplifyingPrintingAndProvingKeepTheValue) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 3000; ++trial) {
    const Bindings symbols = {{"a", random() % 20}, {"b", random() % 20}};
    const auto [dim, value] = RandomExpression(random, symbols, 3);
    const std::string text = Cat("f32[", dim, "]");
    ASSERT_EQ(dim.Evaluate(symbols), value) << text;
    ASSERT_TRUE(Dim::FromTerms(dim.constant_term(), dim.terms()) == dim) << text;
    ASSERT_TRUE(Must(ParseType(text)).shape == Shape{dim}) << text;
    ASSERT_TRUE(value >= 0 || !dim.IsKnownNonNegative()) << text;
    const Intervals open = {{"a", {0, symbols.at("a") + trial % 3}}};
    const auto [least, most] = dim.Range(symbols, open);
    ASSERT_TRUE(least <= value && value <= most) << text;
    for (const auto relation : {kEquals, kAtMost, kAtLeast, kMultipleOf, kBroadcastsTo}) {
      const Condition condition{"it", dim, relation, 4};
      ASSERT_EQ(condition.Decide().value_or(condition.Holds(symbols)), condition.Holds(symbols))
          << text;
      ASSERT_EQ(condition.Decide(symbols, open).value_or(condition.Holds(symbols)),
                condition.Holds(symbols))
          << text;
    }
  }
}

TEST(Dim, ProvesWhatLeastsAndGreatestsBound) {
  const Dim k = Dim::Symbol("k"), n = Dim::Symbol("n");
  EXPECT_TRUE((k - Min(Min(k, 300), n)).IsKnownNonNegative());
  EXPECT_TRUE((Dim(600) - Min(k, 300) - Min(n, 300)).IsKnownNonNegative());
  EXPECT_FALSE((Dim(599) - Min(k, 300) - Min(n, 300)).IsKnownNonNegative());
  EXPECT_EQ((Min(k, 100) * 4).Range({}, {{"k", {0, 90000}}}), (Interval{0, 400}));
}

// As torchvision scales an image, and as a letterbox does.
TEST(Dim, FollowsArithmeticInFloats) {
  const char* text =
      "f32[f32floor(f32mul(f32(h),f32min(f32mul(f32div(1,f32(min(h,w))),800),2.5))),f64scale(w,"
      "f64ratio(416,w))]";
  const Type type = Must(ParseType(text));
  EXPECT_EQ(ToString(type), text);
  for (int64_t h = 1; h < 1500; h += 7) {
    const int64_t w = 2000 - h;
    const float scale = std::min(1 / static_cast<float>(std::min(h, w)) * 800, 2.5f);
    const Ints expected = {static_cast<int64_t>(h * scale), static_cast<int64_t>(w * (416.0 / w))};
    ASSERT_EQ(Evaluate(type.shape, {{"h", h}, {"w", w}}), expected);
  }
  for (const Dim& extent : type.shape) EXPECT_TRUE(Dim::FromTerms(0, extent.terms()) == extent);
}

TEST(Dim, ProvesThatEqualWindowsGiveEqualExtents) {
  const Dim h = Dim::Symbol("h");
  EXPECT_TRUE((h + 2 - 3) / 1 + 1 == h);
  EXPECT_TRUE((h + 2 - 3) / 2 + 1 == CeilDiv(h, 2));
  EXPECT_FALSE(h / 2 * 2 == h);
}

TEST(Dim, NothingMayFollowAWholeType) {
  EXPECT_EQ(ParseType("f32[n,3] rest").status().message(),
            R"(1:10: expected the end but found "rest")");
}

TEST(Dim, SaturatesInPlaceOfOverflowing) {
  const Dim n = Dim::Symbol("n");
  EXPECT_EQ((n * n * n + 1).Evaluate({{"n", kMaxExtent}}), INT64_MAX);
  EXPECT_EQ(Scale(n, 1e30f, false).Evaluate({{"n", 2}}), INT64_MAX);
}

}  // namespace
}  // namespace detfuse
