#include "passes/partition.h"

#include <random>

#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// Each node of the text is a tensor and, unless it is a leaf, an operator. Convs are heavy.
struct Divided {
  explicit Divided(std::string_view text, bool exclusive = true) : graph(ParseGraph(text)) {
    model.exclusive = exclusive;
    NodeMap<size_t> places;
    for (const Node& node : graph.nodes) {
      places[&node] = model.tensors.size();
      model.tensors.push_back({node.name, &node});
      if (node.leaf()) continue;
      const Role role = node.is(OpKind::kOpaque) ? Role::kHost
                        : node.has(kMultiplies)  ? Role::kHeavy
                                                 : Role::kLight;
      HostOperator& op = model.operators.emplace_back(role);
      op.results = {places[&node]};
      for (const Node* operand : node.operands) op.operands.push_back(places[operand]);
    }
    for (const Output& output : graph.outputs) model.tensors[places[output.value]].wanted = true;
  }

  // A line for each part, and one for the host.
  std::vector<std::string> Run() {
    partition = Must(PartitionGraph(graph, model));
    const auto name = [&](size_t i) { return model.tensors[model.operators[i].results[0]].name; };
    const auto port = [](const Port& it) { return Cat(it.name, ": ", it.type); };
    std::vector<std::string> lines = ListOf(partition.parts, [&](const Part& part) {
      return Cat(Join(part.graph.InputPorts(), ", ", port), " | ", Join(part.operators, " ", name),
                 " | ", Join(part.graph.OutputPorts(), ", ", port));
    });
    std::string& host = lines.emplace_back("host");
    for (size_t i = 0; i < partition.places.size(); ++i) {
      if (partition.places[i].on_host) host += Cat(" ", name(i));
    }
    return lines;
  }

  Graph graph;
  HostModel model;
  Partition partition;
};

constexpr char kTwoLevels[] = R"(graph @g(%x: f32[1,2,h,4]) {
  %w = random 1 1 : f32[2,2,1,1]
  %a = conv(%x, %w) {strides=[2,1]}
  %top = opaque(%a) : f32[1,c,k,4]
  %b = conv(%top, %w)
  %skip = relu(%a)
  %y = concat(%b, %skip) {axis=2}
  %flat = reshape(%y) {shape=[8*k+8*((h+1)/2)]}
  return %flat
})";

TEST(Partition, PartsHaveSymbolsOfTheirOwnAndPassMapsChannelsLast) {
  EXPECT_THAT(Divided(kTwoLevels).Run(),
              ElementsAre("x: f32[1,2,h,4] | a skip | a: f32[1,2,(h+1)/2,4], "
                          "skip: f32[1,2,(h+1)/2,4] channels_last",
                          "top: f32[1,2,k,4], skip: f32[1,2,skip_2,4] channels_last | b y flat | "
                          "flat: f32[8*k+8*skip_2]",
                          "host top"));
}

constexpr char kCounting[] = R"(graph @g(%x: f32[1,2,1,w]) {
  %w = random 1 1 : f32[2,2,1,1]
  %a = conv(%x, %w)
  %at = nonzero(%a) {count=k}
  %n = cast(%at) : f32[k,4]
  %map = reshape(%n) {shape=[k,2,2,1]}
  %y = conv(%map, %w)
  return %y
})";

TEST(Partition, APartFindsACountUnlessTheHostKeepsItOrMustGuardIt) {
  EXPECT_THAT(Divided(kCounting).Run(),
              ElementsAre("x: f32[1,2,1,w] | a at n map y | y: f32[k,2,2,1]", "host"));
  Divided kept(kCounting);
  kept.model.operators[1].keeps_count = "it is slow";
  EXPECT_THAT(kept.Run(), ElementsAre("x: f32[1,2,1,w] | a | a: f32[1,2,1,w]",
                                      "at: i64[k,4] | n map y | y: f32[k,2,2,1]", "host at"));
  EXPECT_EQ(kept.partition.places[1].reason, "it is slow");

  Divided guarded(kCounting);
  guarded.model.operators[3].guards = {
      {"the rows", Dim::Symbol("k"), Condition::Relation::kAtLeast, 1}};
  EXPECT_EQ(guarded.Run().back(), "host map");
  for (const Part& part : guarded.partition.parts) EXPECT_THAT(part.guards, testing::IsEmpty());
}

TEST(Partition, ACountThatOnlyAnAttributeNamesIsFoundInThePartOrPassedToIt) {
  constexpr char kText[] = R"(graph @g(%x: f32[1,2,1,w], %v: f32[1,2,1,1]) {
    %w = random 1 1 : f32[2,2,1,1]
    %at = nonzero(%x) {count=k}
    %rows = expand(%v) {shape=[k,2,1,1]}
    %y = conv(%rows, %w)
    return %y
  })";
  for (const Role role : {Role::kLight, Role::kHost}) {
    Divided divided(kText, false);
    divided.model.operators[0].role = role;
    divided.model.operators[1].operands.push_back(divided.model.operators[0].results[0]);
    divided.Run();
    const Graph& part = divided.partition.parts.at(0).graph;
    EXPECT_EQ(part.Counts().size(), role == Role::kLight);
    EXPECT_EQ(Cat(part.OutputPorts()[0].type), "f32[k,2,1,1]");
  }
}

TEST(Partition, APartRepeatsTheDefinitionsThatItNeedsAndSoDoItsGuards) {
  Divided divided(R"(graph @g(%x: f32[1,2,1,w]) {
    let half = (w+1)/2
    let rest = w-half
    let idle = 3*w
    %w = random 1 1 : f32[2,2,1,1]
    %cut = slice(%x) {axis=3, start=half, count=rest}
    %a = conv(%cut, %w)
    %b = opaque(%a) : f32[1,2,1,rest]
    %y = conv(%b, %w)
    return %y
  })");
  divided.model.operators[1].guards = {
      {"the width", Dim::Symbol("rest"), Condition::Relation::kAtLeast, 2}};
  EXPECT_THAT(divided.Run(), ElementsAre("x: f32[1,2,1,w] | cut a | a: f32[1,2,1,rest]",
                                         "b: f32[1,2,1,rest] | y | y: f32[1,2,1,rest]", "host b"));
  const Part& first = divided.partition.parts[0];
  EXPECT_THAT(ListOf(first.graph.definitions, &Definition::symbol), ElementsAre("half", "rest"));
  EXPECT_THAT(divided.partition.parts[1].graph.definitions, testing::IsEmpty());
  for (const int width : {3, 4}) {
    const Tensor x = Must(Tensor::Allocate(DType::kF32, {1, 2, 1, width}));
    EXPECT_EQ(BindShapes(first.graph.InputPorts(), {x}, first.guards).ok(), width == 4);
  }
}

TEST(Partition, ARefusedPartIsTheHostsAndKeepsItsLayouts) {
  Divided divided(kTwoLevels);
  divided.model.accept = [](Part& part) { return part.level == 0; };
  EXPECT_THAT(divided.Run(),
              ElementsAre(testing::EndsWith("skip: f32[1,2,(h+1)/2,4]"), "host top b y flat"));
}

TEST(Partition, GuardsAreInThePartsSymbols) {
  Divided divided(kTwoLevels);
  const Dim rows = (Dim::Symbol("h") + 1) / 2;
  divided.model.operators[4].guards = {{"rows", rows, Condition::Relation::kAtLeast, 3}};
  divided.Run();
  EXPECT_THAT(divided.partition.parts[0].guards, testing::IsEmpty());
  ASSERT_EQ(divided.partition.parts[1].guards.size(), 1);
  EXPECT_EQ(divided.partition.parts[1].guards[0].Failure(),
            "rows is skip_2 but must be at least 3");
}

TEST(Partition, GuardsThatDifferOnlyInTheirRelationAreBothKept) {
  using enum Condition::Relation;
  Divided divided(kTwoLevels);
  const Dim rows = (Dim::Symbol("h") + 1) / 2;
  divided.model.operators[4].guards = {
      {"rows", rows, kAtLeast, 3}, {"rows", rows, kAtMost, 3}, {"again", rows + 1, kAtLeast, 4}};
  divided.Run();
  EXPECT_THAT(ListOf(divided.partition.parts[1].guards, &Condition::relation),
              ElementsAre(kAtLeast, kAtMost));
}

constexpr char kForeignSize[] = R"(graph @g(%x: f32[1,2,4,4], %other: f32[n]) {
  %w = random 1 1 : f32[2,2,1,1]
  %a = conv(%x, %w)
  %y = slice(%a) {axis=2, count=n/2}
  return %y
})";

TEST(Partition, ASizeThatNoInputTellsIsPassedOrLeftToTheHost) {
  Divided exclusive(kForeignSize), free(kForeignSize, false);
  EXPECT_THAT(exclusive.Run(), ElementsAre("x: f32[1,2,4,4] | a | a: f32[1,2,4,4]", "host y"));
  EXPECT_THAT(exclusive.partition.places[1].reason, HasSubstr("the size n/2 does not follow"));
  EXPECT_THAT(free.Run(), ElementsAre("x: f32[1,2,4,4], size.0: u8[0,size_0_1] | a y | "
                                      "y: f32[1,2,size_0_1,4]",
                                      "host"));
  EXPECT_THAT(free.partition.parts[0].sizes, ElementsAre(Dim::Symbol("n") / 2));
}

TEST(Partition, ALightOperatorOfTwoPartsIsTheHostsOrIsRepeated) {
  constexpr char kText[] = R"(graph @g(%x: f32[1,2,4,4]) {
    %w = random 1 1 : f32[2,2,1,1]
    %r = relu(%x)
    %a = conv(%r, %w)
    %o = opaque(%a) : f32[2,2,1,1]
    %b = conv(%r, %o)
    return %b
  })";
  EXPECT_THAT(Divided(kText).Run(),
              ElementsAre(HasSubstr("r: f32[1,2,4,4] | a |"), HasSubstr("| b |"), "host r o"));
  EXPECT_THAT(Divided(kText, false).Run(),
              ElementsAre(HasSubstr("x: f32[1,2,4,4] | r a |"), HasSubstr("| r b |"), "host o"));
}

TEST(Partition, AListIsReshapedToItsSolvedLength) {
  Divided divided(R"(graph @g(%x: f32[1,2,h,1], %anchors: f32[n]) {
    %w = random 1 1 : f32[2,2,1,1]
    %a = conv(%x, %w)
    %flat = reshape(%a) {shape=[2*h]}
    %y = add(%anchors, %flat)
    return %y
  })",
                  false);
  divided.model.solved = {{"n", Dim::Symbol("h") * 2}};
  EXPECT_THAT(divided.Run(), ElementsAre(testing::EndsWith("y: f32[2*h]"), "host"));
}

TEST(Partition, AReshapeIsWrittenInItsOperandsExtents) {
  Divided divided(R"(graph @g(%x: f32[h,w]) {
    %padded = opaque(%x) : f32[1,2,4*h,4*w]
    %filter = random 1 1 : f32[2,2,1,1]
    %a = conv(%padded, %filter) {strides=[2,2]}
    %y = reshape(%a) {shape=[8*h*w]}
    return %y
  })");
  EXPECT_THAT(divided.Run()[0], testing::EndsWith("f32[2*((padded_2+1)/2)*((padded_3+1)/2)]"));
}

TEST(Partition, RefusesOperatorsOutOfOrder) {
  Divided divided(kTwoLevels);
  std::swap(divided.model.operators[0], divided.model.operators[1]);
  EXPECT_THAT(ErrorOf(PartitionGraph(divided.graph, divided.model)), HasSubstr("no new tensor"));
}

// Whatever is computed from known extents by sums, products and strides must be translated, and
// must keep its value.
TEST(ExtentTranslator, FindsWhatFollowsFromKnownExtents) {
  std::mt19937 random(1);
  const auto pick = [&](int least, int most) -> int64_t {
    return least + random() % (most - least + 1);
  };
  for (int trial = 0; trial < 200; ++trial) {
    ExtentTranslator translator;
    Bindings values;
    Shape known;
    for (const std::string name : {"h", "w"}) {
      values[name] = pick(20, 99);
      const Dim outer = (Dim::Symbol(name) + pick(-3, 3)) / pick(1, 4) * pick(1, 2) + pick(0, 2);
      values["own_" + name] = outer.Evaluate(values);
      translator.Learn(known.emplace_back(outer), Dim::Symbol("own_" + name));
    }
    const Dim rows = (known[0] + pick(-2, 2)) / pick(1, 3),
              columns = known[1] * pick(1, 3) + pick(-2, 2);
    for (const Dim& outer : {rows, rows * columns * 3, Min(rows, columns) - known[0] * known[1]}) {
      const std::optional<Dim> inner = translator.Translate(outer);
      ASSERT_TRUE(inner) << Cat(outer, " from ", Bracketed(known));
      EXPECT_FALSE(SymbolsOf({*inner}).contains("h"));
      EXPECT_EQ(inner->Evaluate(values), outer.Evaluate(values)) << Cat(outer, " is ", *inner);
    }
  }
}

TEST(ExtentTranslator, KnowsAProductButNotItsFactors) {
  const Dim h = Dim::Symbol("h"), w = Dim::Symbol("w"), area = Dim::Symbol("area");
  ExtentTranslator translator;
  translator.Learn((h + 1) * (w + 1), area);
  EXPECT_EQ(translator.Translate((h + 1) * (w + 1) * 3 + 1), area * 3 + 1);
  EXPECT_EQ(translator.Translate(h), std::nullopt);
}

}  // namespace
}  // namespace detfuse
