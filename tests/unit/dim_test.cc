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
    for (const auto relation : {kEquals, kAtMost, kAtLeast, kMultipleOf, kBroadcastsTo}) {
      const Condition condition{"it", dim, relation, 4};
      ASSERT_EQ(condition.Decide().value_or(condition.Holds(symbols)), condition.Holds(symbols))
          << text;
    }
  }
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
