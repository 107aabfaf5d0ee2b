// Greedy fusion in one sweep. Clusters are kept in an order in which they can run, and a node joins
// a cluster only where that order survives, so no cycle can form.
#include <algorithm>
#include <deque>

#include "passes/family.h"
#include "passes/passes.h"
#include "passes/shape_check.h"

namespace detfuse {
namespace {

// Bounds the kernel's arguments, registers and compile time.
constexpr int kMaxTensors = 40;

// A group in the making, or one view.
struct Cluster {
  std::vector<Graph::Position> nodes;
  int64_t rank = 0;      // Clusters run in this order.
  int tensors = 0;       // At least as many as its kernel reads and writes.
  bool is_read = false;  // By another cluster, which pins its rank.

  const Node& first() const { return *nodes[0]; }
  bool anchored() const { return first().is(OpKind::kAnchor); }
};

class Fuser {
 public:
  Fuser(Graph& graph, PassContext& context) : graph_(graph), context_(context) {}

  void Run() {
    for (auto node = graph_.nodes.begin(); node != graph_.nodes.end(); ++node) {
      if (!node->operands.empty()) Place(node);
    }
    std::vector<Cluster*> order;
    for (Cluster& cluster : clusters_) {
      if (!cluster.nodes.empty()) order.push_back(&cluster);
    }
    std::ranges::sort(order, {}, &Cluster::rank);
    for (const Cluster* cluster : order) {
      const auto group = cluster->first().computed()
                             ? std::make_shared<Group>(Group{FamilyOf(*cluster)})
                             : nullptr;
      for (const Graph::Position node : cluster->nodes) {
        node->group = group;
        graph_.nodes.splice(graph_.nodes.end(), graph_.nodes, node);
      }
    }
  }

 private:
  Family FamilyOf(const Cluster& cluster) {
    if (cluster.anchored())
      return ChooseFamily(cluster.first(), context_.options, &context_.refusals);
    const auto copies = [](Graph::Position node) { return node->is("copy"); };
    return std::ranges::all_of(cluster.nodes, copies) ? Family::kLayout : Family::kPointwise;
  }

  // The clusters of the node's operands, the last to run first.
  std::vector<Cluster*> Producers(const Node& node) {
    std::vector<Cluster*> producers;
    for (const Node* operand : node.operands) {
      if (cluster_of_.contains(operand)) producers.push_back(cluster_of_.at(operand));
    }
    std::ranges::sort(producers, std::greater(), &Cluster::rank);
    producers.erase(std::unique(producers.begin(), producers.end()), producers.end());
    return producers;
  }

  int TensorsAdded(const Node& node, const Cluster* host) const {
    return 1 + std::ranges::count_if(node.operands, [&](const Node* operand) {
             const auto found = cluster_of_.find(operand);
             if (found != cluster_of_.end()) return found->second != host;
             return !operand->is(OpKind::kConstant) || operand->value.size() != 1;
           });
  }

  Decision CanJoin(const Node& node, const Cluster& host, const Cluster& latest) const {
    if (host.first().is(OpKind::kView)) {
      return Decision::No("it reads ", host.first(), ", and no epilogue runs through a view");
    }
    if (&host != &latest && host.is_read) {
      return Decision::No("it must wait for ", latest.first(), ", and ", host.first(),
                          " cannot, since its result is used before then");
    }
    if (host.tensors + TensorsAdded(node, &host) > kMaxTensors) {
      return Decision::No("a kernel takes at most ", kMaxTensors, " values");
    }
    return CheckShape(host.first().type.shape, node);
  }

  // Anchors come first, since each needs a kernel anyway.
  Cluster* FindHost(const Node& node, const std::vector<Cluster*>& producers) {
    std::vector<Cluster*> candidates = producers;
    std::ranges::stable_partition(candidates, &Cluster::anchored);
    std::vector<Refusal> refusals;
    for (Cluster* host : candidates) {
      const Decision decision = CanJoin(node, *host, *producers[0]);
      if (decision) return context_.MayRewrite() ? host : nullptr;
      refusals.emplace_back("fuse", std::vector{&host->first(), &node}, decision.reason());
    }
    if (!node.is("copy")) {
      context_.refusals.insert(context_.refusals.end(), refusals.begin(), refusals.end());
      return nullptr;
    }
    // Copies of one value share one read of it.
    Cluster* sibling = copies_[node.operands[0]];
    const bool fits = sibling && !sibling->nodes.empty() && CanJoin(node, *sibling, *sibling);
    return fits && context_.MayRewrite() ? sibling : nullptr;
  }

  // Moves a cluster of pointwise ops that nothing else reads into `host`.
  void Absorb(Cluster& host, Cluster& other, const Node& next) {
    if (&other == &host || other.is_read || !other.first().is(OpKind::kPointwise)) return;
    if (host.tensors + other.tensors + TensorsAdded(next, &host) > kMaxTensors) return;
    for (const Graph::Position node : other.nodes) {
      if (!CheckShape(host.first().type.shape, *node)) return;
    }
    for (const Graph::Position node : std::exchange(other.nodes, {})) {
      host.nodes.push_back(node);
      cluster_of_[&*node] = &host;
    }
    host.tensors += other.tensors;
  }

  void Place(Graph::Position node) {
    const std::vector<Cluster*> producers = Producers(*node);
    const bool fuses = context_.options.fuse && node->is(OpKind::kPointwise);
    Cluster* host = fuses ? FindHost(*node, producers) : nullptr;
    if (host == nullptr) {
      host = &clusters_.emplace_back();
      host->rank = next_rank_++;
      if (node->is("copy")) copies_[node->operands[0]] = host;
    } else {
      if (!producers.empty() && host->rank < producers[0]->rank) host->rank = next_rank_++;
      for (Cluster* other : producers) Absorb(*host, *other, *node);
    }
    for (Cluster* producer : producers) producer->is_read |= producer != host;
    host->tensors += TensorsAdded(*node, host);
    host->nodes.push_back(node);
    cluster_of_[&*node] = host;
  }

  Graph& graph_;
  PassContext& context_;
  std::deque<Cluster> clusters_;
  NodeMap<Cluster*> cluster_of_;
  NodeMap<Cluster*> copies_;  // The cluster that copies each value.
  int64_t next_rank_ = 0;
};

}  // namespace

Status Fuse(Graph& graph, PassContext& context) {
  Fuser(graph, context).Run();
  return {};
}

}  // namespace detfuse
