// Turns one group into the launches of a variant.
#pragma once

#include "absl/container/node_hash_map.h"
#include "codegen/toolchain.h"
#include "passes/analysis/context.h"

namespace detfuse {

/// Collects the modules of a plan. Kernels with the same source share one.
class ModuleSet {
 public:
  /// The kernel's launch, with its module's position filled in.
  Launch Add(Kernel kernel, const std::string& step);
  std::vector<Module> Take() && { return std::move(modules_); }

 private:
  std::vector<Module> modules_;
  absl::flat_hash_map<std::string, int> by_source_, named_after_;
};

/// What the steps of a plan share, and add to.
struct Lowering {
  struct Packed {
    int64_t offset;  // In the constants.
    Allocator::Fill fill;
  };
  const Toolchain& toolchain;
  PassContext& context;
  Storage& storage;
  const Bindings& typical;  // As in `Problem`.
  ModuleSet modules = {};
  NodeMap<Packed> packed = {};
};

/// Consecutive stages of a group.
using Stages = std::span<const Nodes>;

/// The maps that later stages take on the chip, and that nothing else needs in memory.
Nodes Unstored(Stages stages, const Storage& storage);

/// Cuts a stage into kernels and schedules them, or schedules several as one kernel. Unless it is
/// `guarded`, a single stage's kernels need no guard.
class VariantBuilder {
 public:
  VariantBuilder(Stages stages, Lowering& lowering, bool guarded);
  VariantBuilder(const VariantBuilder&) = delete;
  VariantBuilder& operator=(const VariantBuilder&) = delete;

  /// The ways to compute the anchor, if there is a choice. They last as long as the builder.
  std::vector<Candidate> Propose(std::vector<Refusal>& refusals) const;
  /// With one of those, or null if there are none.
  StatusOr<Variant> Build(const Candidate* candidate, const std::string& step);

  int load_lanes() const;

 private:
  struct Part {
    const Family& family;
    const Node& lead;
    std::optional<Schedule> schedule;  // None for a prebuilt kernel.
  };

  const View* ViewOfValue(const Node* value) const;
  View AddScratch(Type type, Variant& variant);
  void RepackIfNeeded(const Node& operand);
  std::vector<Nodes> Split(const Nodes& nodes);
  void AddPart(const Family& family, const Nodes& nodes, const LaneLimits& limits);
  const Schedule* AnchorSchedule() const;
  ViewOf view_of() const { return std::bind_front(&VariantBuilder::ViewOfValue, this); }
  Allocator AllocatorFor(Variant& variant);

  Lowering& lowering_;
  const Target& target_;
  const Node& lead_;
  const Family* family_;
  LaneLimits limits_;
  absl::node_hash_map<const Node*, View> scratch_;  // These hide the storage's views.
  const Nodes unstored_;                            // So do these.
  std::list<Node> repacks_;
  std::vector<Part> parts_;
  std::vector<Schedule> chained_;
  Variant common_;  // The guard and scratch that every candidate has.
};

}  // namespace detfuse
