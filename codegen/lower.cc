#include "codegen/lower.h"

#include <algorithm>

#include "base/lists.h"
#include "codegen/memory.h"
#include "codegen/tf32.h"
#include "ir/verifier.h"
#include "ops/indexing.h"
#include "passes/analysis/sections.h"
#include "runtime/bind.h"

namespace detfuse {
namespace {

Step Describe(Stages stages, int index) {
  Step step{.kind = stages[0][0]->stage->family};
  step.name = Cat("k", index, "_", step.kind);
  std::optional<Dim> elements;
  for (const Nodes& nodes : stages) {
    for (const Node* node : nodes) {
      step.ops.push_back(node->op->name);
      if (!node->source.empty() && !Contains(step.sources, node->source))
        step.sources.push_back(node->source);
    }
    const Nodes body = Sections(nodes).body;
    for (size_t i = 0; i < body.size(); ++i) {
      if (i > 0 && body[i]->type.shape == body[i - 1]->type.shape) continue;
      const Dim count = Product(body[i]->type.shape);
      elements = elements ? Max(*elements, count) : count;
    }
  }
  step.elements = stages[0][0]->counts() ? CountOf(*stages[0][0]).bound : elements.value_or(0);
  return step;
}

// A kernel or more for each stage, none of which needs a check.
StatusOr<Variant> Proven(Stages stages, Lowering& lowering, bool guarded, const std::string& step) {
  Variant all;
  for (const Nodes& nodes : stages) {
    const Ranking ranking({&nodes, 1}, lowering, guarded);
    ASSIGN_OR_RETURN(Variant one, ranking.builder->Build(*ranking.Shortlist(1).back(), step));
    all.description += (all.launches.empty() ? "" : " + ") + one.description;
    AddConditions(all.guard, one.guard);
    std::ranges::move(one.launches, std::back_inserter(all.launches));
    all.scratch.insert(all.scratch.end(), one.scratch.begin(), one.scratch.end());
  }
  for (const Node* map : Unstored(stages, lowering.storage))
    all.scratch.push_back(lowering.storage.views.at(map).buffer);
  return all;
}

Status AddVariants(Stages stages, const Ranking& ranking, Lowering& lowering, Step& step) {
  std::vector<Variant>& variants = step.variants;
  const int64_t packed = lowering.storage.constant_bytes;
  for (const Candidate* candidate : lowering.options.all_candidates
                                        ? ranking.Shortlist(lowering.options.shortlist)
                                        : std::vector{ranking.candidates.data()}) {
    ASSIGN_OR_RETURN(variants.emplace_back(), ranking.builder->Build(*candidate, step.name));
  }
  // Where only a GPU chain's own guard breaks, its stages keep their vectors.
  const bool may_part = stages.size() > 1 && lowering.toolchain.arch != 0 &&
                        ranking.builder->AddsToGuard(variants.back());
  for (const bool guarded : {true, false}) {
    if (guarded ? !variants.back().unproven && !may_part : variants.back().guard.empty()) continue;
    ASSIGN_OR_RETURN(variants.emplace_back(), Proven(stages, lowering, guarded, step.name));
  }
  step.load_lanes = ranking.builder->load_lanes();
  step.epilogue_lanes =
      lowering.toolchain.compiler.ok() ? stages.back()[0]->stage->epilogue_lanes : 1;
  if (const int widest = lowering.context.target.register_lanes)
    step.epilogue_lanes = std::min(step.epilogue_lanes, widest);
  step.shape = ranking.shape;
  // A test run needs a stand-in for the constants that these kernels packed.
  if (const int64_t words = (lowering.storage.constant_bytes - packed) / 4;
      words > 0 && !step.shape.empty())
    step.reads.push_back({DType::kI32, Dim::Symbol(symbols::kConstants) + packed, 0, {words}, {1}});
  std::ranges::copy(ranking.refusals, std::back_inserter(lowering.context.refusals));
  return {};
}

// Tells the step what it reads, writes and computes. `positions` are those of the graph's nodes.
BufferUse NoteMemory(Stages stages, const Storage& storage, const NodeMap<int>& positions,
                     Step& step) {
  BufferUse use;
  const Nodes unstored = Unstored(stages, storage);
  NodeSet seen(unstored.begin(), unstored.end());
  const auto note = [&](const Node* value, bool writes) {
    const View* view = storage.ViewOf(value);
    if (!view || !seen.insert(value).second) return;
    if (view->buffer >= 0) (writes ? use.writes : use.reads).push_back(view->buffer);
    if (view->boundary)
      (writes ? use.boundary_writes : use.boundary_reads).push_back(Cat(view->base));
    if (!step.shape.empty()) (writes ? step.writes : step.reads).push_back(view->region());
    if (writes) step.computes.back().region = view->region();
  };
  for (const Nodes& nodes : stages) {
    for (const Node* node : nodes) {
      for (const Node* operand : node->operands) note(operand, false);
      step.computes.push_back({positions.at(node)});
      note(node, true);
    }
  }
  for (const Variant& variant : step.variants)
    use.scratch.insert(use.scratch.end(), variant.scratch.begin(), variant.scratch.end());
  return use;
}

// A step that holds one of the `known` counts follows the table. It can hold a later one only in
// groups that were written by hand.
Status NoteCounts(const Step& step, const std::vector<Count>& counts, size_t known,
                  BufferUse& use) {
  if (counts.empty()) return {};
  std::set<std::string> symbols = SymbolsOf({step.elements});
  for (const Variant& variant : step.variants) {
    for (const Launch& launch : variant.launches) {
      symbols.merge(SymbolsOf(launch.arguments));
      symbols.merge(SymbolsOf({launch.blocks}));
    }
  }
  for (size_t i = known; i < counts.size(); ++i) {
    if (symbols.contains(counts[i].symbol))
      return InvalidArgumentError(step.name, " needs the count ", counts[i].symbol,
                                  " before it is found");
  }
  if (symbols.contains(symbols::kTable)) use.boundary_reads.emplace_back(symbols::kTable);
  if (step.count >= 0) use.boundary_writes.push_back(counts[step.count].symbol);
  return {};
}

// Puts the kernels that write the table after the steps that find the counts.
void AddTableSteps(Lowering& lowering, std::vector<BufferUse>& uses, Plan& plan) {
  size_t read = 0;
  for (auto& [count, kernel] : lowering.table->Writers()) {
    const auto finder = std::ranges::find(plan.steps, static_cast<int>(count), &Step::count);
    const std::string kind = kernel.launch.entry;
    Step step{Cat(finder->name, "_", kind), kind, {kind}};
    step.elements = 1;
    step.variants = {
        {.description = kind, .launches = {lowering.Add(std::move(kernel), step.name)}}};
    BufferUse use{.boundary_reads = {symbols::kTable}, .boundary_writes = {symbols::kTable}};
    for (; read <= count; ++read) use.boundary_reads.push_back(plan.counts[read].symbol);
    uses.insert(uses.begin() + (finder - plan.steps.begin()) + 1, std::move(use));
    plan.steps.insert(finder + 1, std::move(step));
  }
  plan.table_words = lowering.table->words();
}

// Gives the plan its steps, and the buffers that they use.
Status AddSteps(const Graph& graph, Lowering& lowering, Plan& plan) {
  NodeMap<int> positions;
  for (const Node& node : graph.nodes) positions.emplace(&node, positions.size());
  std::vector<BufferUse> uses;
  size_t known = 0;
  const auto add = [&](Stages stages, const Ranking& ranking) {
    Step& step = plan.steps.emplace_back(Describe(stages, plan.steps.size()));
    if (stages[0][0]->counts()) step.count = known;
    if (lowering.table) lowering.table->StartStep(step.elements, known);
    RETURN_IF_ERROR(AddVariants(stages, ranking, lowering, step));
    uses.push_back(NoteMemory(stages, lowering.storage, positions, step));
    return NoteCounts(step, plan.counts, std::exchange(known, known + (step.count >= 0)),
                      uses.back());
  };
  for (const Stages group : graph.Groups()) {
    if (group.size() > 1 && !lowering.options.all_candidates) {
      const StatusOr<Ranking> chain = RankChain(group, lowering);
      if (chain.ok()) {
        RETURN_IF_ERROR(add(group, *chain));
        continue;
      }
      // It was written by hand, or fused for another target.
      lowering.context.refusals.emplace_back("chain", Nodes{group[0][0], group[1][0]},
                                             Cat(chain.status().message()));
    }
    for (Stages rest = group; !rest.empty(); rest = rest.subspan(1)) {
      RETURN_IF_ERROR(add(rest.first(1), {rest.first(1), lowering, true}));
      for (size_t count = 2; lowering.options.all_candidates && count <= rest.size(); ++count) {
        const StatusOr<Ranking> chain = RankChain(rest.first(count), lowering);
        if (!chain.ok()) break;
        RETURN_IF_ERROR(add(rest.first(count), *chain));
      }
    }
  }
  if (lowering.table) AddTableSteps(lowering, uses, plan);
  for (const Dim& bytes : lowering.storage.buffer_bytes) plan.buffers.push_back({bytes});
  PlanMemory(uses, plan);
  return {};
}

Status PackConstants(Graph graph, Lowering& lowering, int threads, Plan& plan) {
  plan.constant_bytes = lowering.storage.constant_bytes;
  ASSIGN_OR_RETURN(plan.constants, Annotate(AllocateHost(plan.constant_bytes), "the weights"));
  for (const Node* node : lowering.storage.constants) {
    if (node->value.size() == 0) continue;
    const View& view = lowering.storage.views.at(node);
    std::byte* data = plan.constants.get() + view.address().Evaluate({{symbols::kConstants, 0}});
    const Tensor packed{view.dtype, node->value.shape, Evaluate(view.strides, {}), data};
    CopyElements(node->value, packed);
    if (view.tf32) RoundToTf32({packed.as<uint32_t>(), static_cast<size_t>(packed.span().end / 4)});
  }
  graph = {};
  for (auto& [offset, fill] : lowering.fills)
    std::exchange(fill, nullptr)(plan.constants.get() + offset, threads);
  return {};
}

}  // namespace

StatusOr<Plan> Lower(Graph graph, const Toolchain& toolchain, PassContext& context,
                     const CandidateOptions& options, int threads) {
  Plan plan{toolchain.arch, graph.InputPorts(), graph.OutputPorts()};
  ASSIGN_OR_RETURN(plan.requirements, Verify(graph));
  plan.counts = TakeCounts(graph, plan.requirements);
  ASSIGN_OR_RETURN(Storage storage, AssignStorage(graph, context.target));
  MarkTf32(graph, context.target, storage);
  const Bindings typical = TypicalSizes(graph);
  Lowering lowering{toolchain, options, context, storage, typical};
  if (!plan.on_cpu() && !plan.counts.empty()) lowering.table.emplace(plan.counts);
  RETURN_IF_ERROR(AddSteps(graph, lowering, plan));
  if (!plan.counts.empty()) RETURN_IF_ERROR(CheckBounds(plan, {}));
  std::set<std::string> symbols;
  for (const Port& port : plan.inputs) symbols.merge(SymbolsOf(port.type.shape));
  for (const std::string& symbol : symbols)
    plan.typical_sizes.emplace_back(symbol, typical.at(symbol));
  plan.checks_indices = std::ranges::any_of(graph.nodes, MayMeetBadIndex);
  plan.counts_invalid_boxes =
      std::ranges::any_of(graph.nodes, [](const Node& node) { return node.is(op::kRoiAlign); });
  plan.tickets = lowering.tickets;
  plan.modules = std::move(lowering.modules);
  RETURN_IF_ERROR(PackConstants(std::move(graph), lowering, threads, plan));
  return plan;
}

}  // namespace detfuse
