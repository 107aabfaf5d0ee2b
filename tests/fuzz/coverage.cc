#include "tests/fuzz/coverage.h"

#include <regex>

#include "codegen/cpu/backend.h"
#include "codegen/cuda/backend.h"
#include "ops/ops.h"
#include "ops/roi_align.h"
#include "tools/debug/fault.h"

namespace detfuse {
namespace {

using Phrases = std::vector<std::string>;

// The rule, and some words of the reason.
const Phrases kRefusals = {"pyramid: differ in more than their scales",
                           "pyramid: pool different boxes",
                           "pyramid: chosen by different levels",
                           "pyramid: not a rising function",
                           "pyramid: which no map takes",
                           "pyramid: not simply assigned",
                           "fold-batch-norm: would not be finite",
                           "fold-batch-norm: has another use",
                           "fuse: no epilogue runs through a view",
                           "fuse: it is excluded",
                           "fuse: it must wait for",
                           "fuse: takes at most",
                           "fuse: broadcasts",
                           "roi_align: different types",
                           "roi_align: fusion is off",
                           "roi_align: it is excluded",
                           "roi_align: it is disabled"};
const Phrases kCpuRefusals = {
    "conv_packed: known only at run time", "conv_packed: empty or too large",
    "conv_packed: product of the strides", "conv_depthwise: filters width",
    "conv_winograd: not finite",           "conv_winograd: quantisers",
    "roi_align: different channels"};
const Phrases kGpuRefusals = {"fold-batch-norm: would not suit f",
                              "conv_mma: but the filter is",
                              "conv_mma: too few to fill a tile",
                              "conv_mma: byte boundaries",
                              "conv_mma: offset group",
                              "conv_mma: tensor cores need",
                              "conv_tiled: known only at run time",
                              "conv_tiled: empty or too large",
                              "roi_align: fills no vector",
                              "roi_align: pooled width",
                              "roi_align: number of levels",
                              "roi_align: cannot be read as vectors",
                              "lanes: stride",
                              "lanes: offset",
                              "conv_wgmma: cannot compute",
                              "conv_wgmma: has groups",
                              "conv_wgmma: filters of its own",
                              "conv_wgmma: tile its result",
                              "conv_wgmma: the stride is",
                              "conv_wgmma: given at run time"};

// The kinds of a GPU's candidates: their names, without the sizes.
const Phrases kCandidates = {"mma",         "mma-split",         "fma",          "fma-split",
                             "tf32x3",      "tf32x3-split",      "wgmma",        "wgmma-turns",
                             "wgmma-split", "wgmma-turns-split", "chain",        "chain-turns",
                             "chain-mma",   "chain-fma",         "chain-tf32x3", "row"};

void NoteRefusal(const Reason& refusal, Reached& reached) {
  reached.insert(Cat("refusal ", refusal.rule, ": ", Gist(refusal.reason)));
}

bool Has(const Reached& reached, const std::string& phrase) {
  const size_t split = phrase.find(' ') + 1;
  const std::string head = Cat("refusal ", phrase.substr(0, split));
  return std::ranges::any_of(reached, [&](const std::string& entry) {
    return entry.starts_with(head) && entry.find(phrase.substr(split)) != std::string::npos;
  });
}

}  // namespace

void NoteModel(const RandomModel& model, Reached& reached) {
  for (const Node& node : model.graph.nodes) {
    reached.insert({"op " + node.op->name, Cat("type ", node.type.dtype)});
    if (!node.is(op::kRoiAlign)) continue;
    reached.insert(node.get(attr::kRotated)
                       ? "rotated boxes"
                       : Cat("roi_pool ", NameIn(kRoiPools, node.get(attr::kRoiPool))));
  }
}

void NoteRewrite(const std::string& rewrite, Reached& reached) {
  reached.insert("rule " + rewrite.substr(0, rewrite.find('@')));
}

void NotePlan(const Plan& plan, const std::vector<Choice>& choices, Reached& reached) {
  for (const Reason& refusal : plan.refusals) NoteRefusal(refusal, reached);
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    const Step& step = plan.steps[i];
    const std::optional<int> variant = choices[i].variant;
    reached.insert(!variant ? "empty step"
                            : Cat(*variant == 0 ? "kernel " : "fallback ", step.kind));
    if (!variant) continue;
    static const std::regex kSizes("-[0-9x]+|(split)[0-9]+");
    reached.insert("candidate " +
                   std::regex_replace(step.variants[*variant].candidate, kSizes, "$1"));
  }
}

std::vector<std::string> NotReached(const Reached& reached, bool cpu, bool gpu) {
  Phrases wanted = {"empty step", "rotated boxes"}, refusals = kRefusals, missing;
  if (cpu) refusals.insert(refusals.end(), kCpuRefusals.begin(), kCpuRefusals.end());
  if (gpu) refusals.insert(refusals.end(), kGpuRefusals.begin(), kGpuRefusals.end());
  for (const auto& [name, op] : Ops()) wanted.push_back("op " + name);
  for (const auto& [dtype, type] : kDTypes) wanted.push_back(Cat("type ", type));
  for (const auto& [pool, name] : kRoiPools) wanted.push_back(Cat("roi_pool ", name));
  std::vector<Target> targets;
  if (cpu) targets.push_back(cpu::MakeTarget(HostCpu()));
  if (gpu) targets.push_back(CudaTarget(90, true));
  for (const std::string& kind : gpu ? kCandidates : Phrases())
    wanted.push_back("candidate " + kind);
  for (const std::string& rule : Rules(targets)) wanted.push_back("rule " + rule);
  for (const Target& target : targets) {
    for (const Family& family : target.families) {
      wanted.push_back(Cat("kernel ", family.name));
      // Without an epilogue, a kernel may have nothing to guard.
      if (!family.has(kNoEpilogue)) wanted.push_back(Cat("fallback ", family.name));
    }
  }
  std::ranges::remove_copy_if(wanted, std::back_inserter(missing),
                              [&](const std::string& entry) { return reached.contains(entry); });
  std::ranges::remove_copy_if(refusals, std::back_inserter(missing),
                              std::bind_front(Has, std::cref(reached)));
  return missing;
}

}  // namespace detfuse
