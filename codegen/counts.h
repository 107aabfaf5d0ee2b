// How a GPU's kernels follow counts that stay in its memory.
//
// The host launches each kernel with a grid for the most that the counts can be. A kernel of one
// thread follows each count. It checks the requirements on the counts so far, and writes a row of a
// table for each launch before the next count: its true number of blocks, and the part of each
// argument that follows from counts. After a broken requirement, every number of blocks is 0.
#pragma once

#include "passes/analysis/target.h"

namespace detfuse {

class CountTable {
 public:
  explicit CountTable(std::vector<Count> counts) : counts_(std::move(counts)) {}

  /// The kernels from now on are those of a step with so many elements, after `known` counts.
  void StartStep(const Dim& elements, size_t known);
  /// Makes a kernel read its row, if it needs one.
  void Serve(Kernel& kernel);

  /// The kernels that write the rows, each by the position of the count that it follows.
  std::map<size_t, Kernel> Writers() const;
  int64_t words() const { return words_; }

 private:
  struct Row {
    int64_t offset;
    Shape values;
  };

  bool HoldsCount(const Shape& dims) const;
  Dim CountedPart(const Dim& dim) const;

  std::vector<Count> counts_;
  std::map<size_t, std::vector<Row>> rows_;  // By how many counts are known.
  Dim elements_;
  size_t known_ = 0;
  int64_t words_ = 1;  // The first tells whether every requirement has held.
};

}  // namespace detfuse
