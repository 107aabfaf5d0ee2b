// Lets the interpreter break near-ties as a device did.
//
// Two scores that are closer than the tolerance may be ranked either way, and one near a threshold
// may fall on either side. Whole detections then come, go or change places. So each selection of
// the interpreter is handed the device's operands, if those are within the tolerance of its own. It
// must then choose exactly as the device did, and all that follows is held to the tolerance again.
//
// A value halfway between two levels of a quantiser may round to either, and later layers spread
// that. So where the device has a value in memory that differs from the interpreter's by such ties
// alone, the interpreter goes on from it. Whichever value that is, the run remains one that the
// model as written allows, so it need not be known what the passes made of each node.
#pragma once

#include "tools/debug/doubts.h"
#include "tools/job.h"

namespace detfuse {

/// Whether it is an anchor that chooses elements by their values.
bool Selects(const Node& node);

/// What a device had in one run.
struct Evidence {
  struct Ballot {
    std::string label;
    std::vector<Tensor> operands;
  };
  struct Stored {
    std::string label;
    Numbers elements;
  };

  bool empty() const { return ballots.empty() && stored.empty(); }

  std::vector<Ballot> ballots;  // What each selection read.
  // Only for a model with quantisers: all that was in memory, and the labels of the convs that read
  // a quantiser's result which never was.
  std::vector<Stored> stored;
  std::set<std::string> unseen;
};

/// Runs the job one step at a time, unless its model has no selection and no quantiser.
StatusOr<Evidence> GatherEvidence(Job job);

/// One run of the interpreter beside a device's.
class Follower {
 public:
  Follower(const Evidence& evidence, double tolerance)
      : doubts(tolerance), evidence_(evidence), tolerance_(tolerance) {}

  StatusOr<Results> Run(const Graph& graph, const std::vector<Tensor>& inputs, int threads,
                        const decltype(Watcher::after)& after = nullptr);

  Doubts doubts;  // Those that no value in memory has settled.
  Selected selected;
  Nodes ties;          // The selections that would have chosen otherwise from their own operands.
  int settled = 0;     // How many values in memory have settled doubts.
  int64_t turned = 0;  // How many of their elements were not the interpreter's own.

 private:
  Status Follow(const Node& selection, std::vector<Tensor>& operands);
  Status Inspect(const Node& node, const std::vector<Tensor>& operands, const Tensor& value);
  Status Settle(const Node& node, const Tensor& value);

  const Evidence& evidence_;
  const double tolerance_;
  Bindings bindings_;
  NodeMap<Tensor> taken_;  // In place of the interpreter's own.
};

/// If `got` is past the tolerance and the model selects or quantises, `expected` becomes the
/// results with the device's near-ties, and the job keeps what was selected from. Gives those ties
/// as whole lines, or "".
StatusOr<std::string> SettleTies(Job& job, const Results& got, Results& expected);

}  // namespace detfuse
