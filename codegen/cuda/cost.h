// Estimates a kernel's time from counts and a GPU's nominal rates. The estimates rank candidates
// where nothing has been measured. They have not been fitted to hardware, and only the candidate
// log shows them.
#pragma once

#include "codegen/cuda/gemm.h"

namespace detfuse {

class CostModel {
 public:
  CostModel(int arch, const Problem& problem);

  /// In microseconds, launches included.
  double Of(const WarpTiling& tiling) const;
  double Of(const WarpgroupTiling& tiling) const;
  double OfDepthwise(int pixels) const;

  /// Whether this many blocks leave half of the GPU idle.
  bool Few(const Dim& blocks) const { return 2 * Typical(blocks) <= gpu_.multiprocessors; }

  /// For a multiprocessor and a cycle.
  struct Gpu {
    int arch, multiprocessors, shared_bytes;
    double half_products, float_products;
  };

 private:
  double Typical(const Dim& count) const;
  double Waves(double blocks, double resident) const;
  double SplitCycles(int splits) const;
  double TrafficCycles() const;

  const Problem& problem_;
  const Schedule& schedule_ = problem_.schedule;
  Gpu gpu_;
};

}  // namespace detfuse
