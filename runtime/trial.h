// Runs the variants of one step side by side, at a call's sizes, on memory and data of its own.
//
// Operands and weights alike are small multiples of 1/16. A conv's sums are then exact in any
// order, and neither a warm-up on zeros nor a model's own weights can hide a fault.
#pragma once

#include "runtime/kernel_call.h"

namespace detfuse {

class Trial {
 public:
  /// Runs the reference: the first variant that is proven and whose guard holds. `bindings` are a
  /// call's. A trial allocates and waits, and needs the GPU's context to be current.
  static StatusOr<Trial> Start(const LoadedPlan& loaded, const Step& step, Bindings bindings,
                               cu::Stream stream);

  /// Fails if the variant cannot run, or leaves other results than the reference.
  Status Check(const Variant& variant) const;

  /// The median of several replays, with a warm cache.
  StatusOr<double> Microseconds(const Variant& variant) const;

 private:
  Trial(const LoadedPlan& loaded, const Step& step, Bindings bindings, cu::Stream stream)
      : loaded_(&loaded), step_(&step), bindings_(std::move(bindings)), stream_(stream) {}

  Status Allocate();
  Tensor SpanOf(const Region& region) const;
  StatusOr<std::vector<Tensor>> Run(const Variant& variant) const;

  const LoadedPlan* loaded_;
  const Step* step_;
  Bindings bindings_;
  cu::Stream stream_;
  std::vector<DeviceMemory> memory_;
  const Variant* reference_ = nullptr;
  std::vector<Tensor> expected_;
};

}  // namespace detfuse
