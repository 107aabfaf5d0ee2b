// Lets the interpreter break near-ties as a device did.
//
// Two scores that are closer than the tolerance may be ranked either way, and one near a threshold
// may fall on either side. Whole detections then come, go or change places. So each selection of
// the interpreter is handed the device's operands, if those are within the tolerance of its own. It
// must then choose exactly as the device did, and all that follows is held to the tolerance again.
#pragma once

#include <array>

#include "tools/job.h"

namespace detfuse {

/// Whether it is an anchor that chooses elements by their values.
bool Selects(const Node& node);

/// What one selection read on a device.
struct Ballot {
  std::string label;
  std::vector<Tensor> operands;
};

/// Runs the job one step at a time, unless its model selects nothing.
StatusOr<std::vector<Ballot>> ReadBallots(Job job);

/// One run of the interpreter beside a device's ballots.
class Follower {
 public:
  Follower(const std::vector<Ballot>& ballots, double tolerance)
      : ballots_(ballots), tolerance_(tolerance) {}

  StatusOr<Results> Run(const Graph& graph, const std::vector<Tensor>& inputs, int threads,
                        const decltype(Watcher::after)& after = nullptr);

  /// `own`, a node's value. But where a comparison or a rounding before it may go either way, each
  /// element is the outcome that is nearest to `got`.
  StatusOr<Tensor> Nearest(const Node& node, const Tensor& own, const Tensor& got) const;

  Selected selected;
  Nodes ties;  // The selections that would have chosen otherwise from their own operands.

 private:
  Status Follow(const Node& selection, std::vector<Tensor>& operands);
  Status Inspect(const Node& node, const std::vector<Tensor>& operands, const Tensor& value);

  const std::vector<Ballot>& ballots_;
  const double tolerance_;
  Bindings bindings_;
  NodeSet rounded_;                        // What a device may compute a little differently.
  NodeMap<std::array<Tensor, 2>> doubts_;  // The values if all close calls go down, and up.
};

/// If `got` is past the tolerance and the model selects, `expected` becomes the results with the
/// device's near-ties, and the job keeps what was selected from. Gives those ties in words, or "".
StatusOr<std::string> SettleTies(Job& job, const Results& got, Results& expected);

}  // namespace detfuse
