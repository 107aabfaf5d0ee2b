#include "frontend/onnx_parts.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"

namespace detfuse {
namespace {

class Partitioner {
 public:
  Partitioner(const Cut& cut, std::set<const onnx::NodeProto*> failed)
      : cut_(cut), blocked_(std::move(failed)), facts_(cut.nodes.size()) {
    for (const std::string& name : cut.inputs) producers_[name] = kInput;
    for (size_t i = 0; i < facts_.size(); ++i) {
      Learn(i);
      for (const std::string& name : cut.nodes[i]->output()) producers_.try_emplace(name, i);
    }
    BlockIndexing();
    if (!blocked_.empty()) Connect();
  }

  std::vector<Part> Largest(size_t count) {
    std::map<int, std::vector<int>> by_root;
    for (size_t i = 0; i < facts_.size() && !blocked_.empty(); ++i) {
      if (!facts_[i].free && !blocked_.contains(cut_.nodes[i])) by_root[Root(i)].push_back(i);
    }
    std::vector<std::vector<int>> members;
    members.reserve(by_root.size());
    for (auto& [root, nodes] : by_root) members.push_back(std::move(nodes));
    std::ranges::stable_sort(members, std::greater(), &std::vector<int>::size);
    members.resize(std::min(members.size(), count));
    std::vector<Part> parts;
    parts.reserve(members.size());
    for (const std::vector<int>& nodes : members) parts.push_back(Describe(nodes));
    return parts;
  }

 private:
  static constexpr int kInput = -1, kWeight = -2;

  struct Facts {
    std::vector<std::pair<std::string, int>> reads;  // Each name, with its producer.
    bool free = false;  // It follows from constants and shapes, so any part may repeat it.
    int picker = -1;    // The NonZero whose result it rearranges.
    int stage = 0;      // The most blocked nodes on a path to it.
    int parent = 0;
  };

  int ProducerOf(const std::string& name) const {
    return producers_.contains(name) ? producers_.at(name) : kWeight;
  }
  bool IsFree(int producer) const {
    return producer == kWeight || (producer >= 0 && facts_[producer].free);
  }

  void Learn(int i) {
    static const std::set<std::string> kRearranging = {"Cast",      "Expand",   "Gather", "Max",
                                                       "Reshape",   "Slice",    "Split",  "Squeeze",
                                                       "Transpose", "Unsqueeze"};
    const onnx::NodeProto& node = *cut_.nodes[i];
    Facts& facts = facts_[i];
    facts.parent = i;
    for (const std::string& name : NamesRead(node))
      facts.reads.emplace_back(name, ProducerOf(name));
    facts.free =
        !blocked_.contains(&node) &&
        (node.op_type() == "Shape" || node.op_type() == "Size" ||
         std::ranges::all_of(facts.reads, [&](const auto& read) { return IsFree(read.second); }));
    const int first = facts.reads.empty() ? kWeight : facts.reads[0].second;
    facts.picker = node.op_type() == "NonZero"                           ? i
                   : first >= 0 && kRearranging.contains(node.op_type()) ? facts_[first].picker
                                                                         : -1;
  }

  // Behind a node that failed nothing could be tried, so indices are judged by where they come
  // from.
  void BlockIndexing() {
    const auto picker_of = [&](const Facts& facts) {
      return facts.reads.size() > 1 && facts.reads[1].second >= 0
                 ? facts_[facts.reads[1].second].picker
                 : -1;
    };
    std::set<int> put_back;
    for (size_t i = 0; i < facts_.size(); ++i) {
      if (cut_.nodes[i]->op_type().starts_with("Scatter")) put_back.insert(picker_of(facts_[i]));
    }
    put_back.erase(-1);
    for (int i = 0; i < std::ssize(facts_); ++i) {
      const std::string& op = cut_.nodes[i]->op_type();
      const bool known =
          op == "Gather" && facts_[i].reads.size() > 1 && IsFree(facts_[i].reads[1].second);
      const bool indexes = (op.starts_with("Gather") || op.starts_with("Scatter")) && !known;
      if (op == "NonZero" ? !put_back.contains(i)
                          : indexes && !put_back.contains(picker_of(facts_[i]))) {
        blocked_.insert(cut_.nodes[i]);
        facts_[i].free = false;
      }
    }
  }

  int Root(int i) {
    while (facts_[i].parent != i) i = facts_[i].parent = facts_[facts_[i].parent].parent;
    return i;
  }

  void Connect() {
    for (int i = 0; i < std::ssize(facts_); ++i) {
      Facts& facts = facts_[i];
      for (const auto& [name, producer] : facts.reads) {
        if (producer >= 0)
          facts.stage = std::max(
              facts.stage, facts_[producer].stage + int{blocked_.contains(cut_.nodes[producer])});
      }
      if (facts.free || blocked_.contains(cut_.nodes[i])) continue;
      for (const auto& [name, producer] : facts.reads) {
        if (producer >= 0 && !IsFree(producer) && facts_[producer].stage == facts.stage)
          facts_[Root(producer)].parent = Root(i);
      }
    }
  }

  Part Describe(const std::vector<int>& members) {
    Part part{.nodes = static_cast<int>(members.size())};
    const std::set<int> inside(members.begin(), members.end());
    std::set<int> reached = inside;
    std::set<std::string> listed, wanted(cut_.outputs.begin(), cut_.outputs.end());
    std::vector<int> pending = members;
    const auto at_hand = [&](const auto& read) {
      return IsFree(read.second) || listed.contains(read.first);
    };
    for (size_t next = 0; next < pending.size(); ++next) {
      for (const auto& [name, producer] : facts_[pending[next]].reads) {
        // What is read for its shape alone need not be an input, if it follows from the others.
        const bool repeats = next >= members.size() && producer >= 0 && !listed.contains(name) &&
                             !blocked_.contains(cut_.nodes[producer]) &&
                             std::ranges::all_of(facts_[producer].reads, at_hand);
        if (producer >= 0 && (IsFree(producer) || repeats)) {
          if (reached.insert(producer).second) pending.push_back(producer);
        } else if ((producer >= 0 ? !inside.contains(producer) : cut_.from.contains(name)) &&
                   listed.insert(name).second) {
          part.from.push_back(name);
        }
      }
    }
    std::set<std::string> read_inside;
    for (int i = 0; i < std::ssize(facts_); ++i) {
      if (facts_[i].free && !reached.contains(i)) continue;
      for (const auto& [name, producer] : facts_[i].reads)
        (reached.contains(i) ? read_inside : wanted).insert(name);
    }
    for (const int i : members) {
      const onnx::NodeProto& node = *cut_.nodes[i];
      ++part.operators[node.op_type()];
      for (const std::string& name : node.output()) {
        // A result of which only the shape is wanted still ends the part.
        if (wanted.contains(name) || (node.output_size() == 1 && !read_inside.contains(name)))
          part.to.push_back(name);
      }
    }
    return part;
  }

  const Cut& cut_;
  std::set<const onnx::NodeProto*> blocked_;
  std::vector<Facts> facts_;
  absl::flat_hash_map<std::string, int> producers_;
};

}  // namespace

std::vector<Part> Partition(const Cut& cut, std::set<const onnx::NodeProto*> failed, size_t count) {
  return Partitioner(cut, std::move(failed)).Largest(count);
}

}  // namespace detfuse
