// Turns one group into the launches of a variant.
#pragma once

#include "absl/container/node_hash_map.h"
#include "codegen/toolchain.h"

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
    Provider::Fill fill;
  };
  const Backend& backend;
  PassContext& context;
  Storage storage;
  ModuleSet modules = {};
  NodeMap<Packed> packed = {};
};

/// Cuts a group into kernels and schedules them. Unless it is `guarded`, they need no guard.
class VariantBuilder {
 public:
  VariantBuilder(const Nodes& group, Lowering& lowering, bool guarded);
  /// One kernel for a conv's group and that of the conv after it, which takes its map from
  /// registers. That map is written to memory too if it is `stored`.
  VariantBuilder(const Nodes& group, const Nodes& chained, bool stored, Lowering& lowering);
  VariantBuilder(const VariantBuilder&) = delete;
  VariantBuilder& operator=(const VariantBuilder&) = delete;

  /// The ways to compute the anchor, if there is a choice. They last as long as the builder.
  std::vector<Candidate> Propose(const Bindings& typical, std::vector<Refusal>& refusals) const;
  /// With one of those, or null if there are none.
  StatusOr<Variant> Build(const Candidate* candidate, const std::string& step);

  int load_lanes() const;

 private:
  struct Part {
    Family family;
    const Node* lead;
    std::optional<Schedule> schedule;  // None for a prebuilt kernel.
  };

  const View* ViewOfValue(const Node* value) const;
  View AddScratch(Type type, Variant& variant);
  void RepackIfNeeded(const Node& operand);
  std::vector<Nodes> Split(const Nodes& group);
  Schedule ScheduleOf(Family family, const Nodes& nodes, const LaneLimits& limits) const;
  void AddPart(Family family, const Nodes& nodes, const LaneLimits& limits);
  const Schedule* AnchorSchedule() const;
  std::vector<Kernel> EmitPrebuilt(const Node& node) const;
  Provider ProviderFor(Variant& variant);

  Lowering& lowering_;
  const Node& lead_;
  Family family_;
  LaneLimits limits_;
  absl::node_hash_map<const Node*, View> scratch_;  // These hide the storage's views.
  const Node* unstored_ = nullptr;                  // So does this.
  std::list<Node> repacks_;
  std::vector<Part> parts_;
  std::optional<Schedule> chained_;
  Variant common_;  // The guard and scratch that every candidate has.
};

}  // namespace detfuse
