#include "compiler/tune.h"

#include "base/sources.h"
#include "runtime/bind.h"
#include "runtime/cuda/test_run.h"

namespace detfuse {
namespace {

Status TuneStep(const GpuExecutable& executable, const Step& step, const Bindings& bindings,
                const TuneObserver& observe, TuneReport& report) {
  ASSIGN_OR_RETURN(const TestRun test, TestRun::Start(executable, step, bindings, nullptr));
  if (!test.varies()) {
    report.skipped.push_back(Cat(step.name, ": its result varies too little to show a fault"));
    return {};
  }
  const bool timed = !executable.gpu().info().simulated();
  for (const Variant& variant : step.variants) {
    if (variant.candidate.empty() || !AllHold(variant.guard, bindings)) continue;
    ++report.checked;
    if (observe) RETURN_IF_ERROR(observe(step, variant, bindings, std::nullopt));
    double microseconds = 0;
    const Status status = executable.validation().Examine(test, variant, [&]() -> Status {
      if (!timed) return {};
      ASSIGN_OR_RETURN(microseconds, test.Microseconds(variant));
      return {};
    });
    const auto outcome = status.ok() ? StatusOr<double>(microseconds) : status;
    if (observe) RETURN_IF_ERROR(observe(step, variant, bindings, outcome));
    if (!status.ok()) {
      if (!executable.gpu().Synchronize(nullptr).ok()) return Annotate(status, variant.candidate);
      report.failures.push_back(Cat(step.name, ": ", variant.candidate, ": ", status.message()));
    }
    if (!status.ok() || !timed) continue;
    TunedChoice& best = report.tuned[step.shape];
    if (best.kernel.empty() || microseconds < best.microseconds)
      best = {variant.candidate, microseconds};
  }
  return {};
}

}  // namespace

StatusOr<TuneReport> Tune(const GpuExecutable& executable, const std::vector<Tensor>& inputs,
                          const std::vector<Tensor>& outputs, const TuneObserver& observe) {
  const Plan& plan = executable.plan();
  const Gpu::Scope scope(executable.gpu());
  ASSIGN_OR_RETURN(const BoundPlan bound, Bind(plan, inputs, outputs));
  TuneReport report;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    const Step& step = plan.steps[i];
    const auto& [variant, reason] = bound.choices[i];
    if (step.shape.empty() || !variant) continue;
    if (step.variants[*variant].candidate.empty()) {
      report.skipped.push_back(Cat(step.name, ": these inputs take its fallback, since ", reason));
      continue;
    }
    RETURN_IF_ERROR(Annotate(TuneStep(executable, step, bound.bindings, observe, report),
                             Cat("tuning ", step.name)));
  }
  return report;
}

Status SaveTuning(const Path& path, const GpuInfo& gpu, const TunedChoices& tuned) {
  ASSIGN_OR_RETURN(Tuning tuning, Tuning::Read(path));
  Tuning::Gpu& known = tuning.gpus[gpu.name];
  known.arch = gpu.arch;
  for (const auto& [shape, choice] : tuned) known.winners[shape] = choice;
  const Sources::Scope updating(Sources::Current().Except(path));
  return WriteFiles({{path, tuning.Encode()}});
}

}  // namespace detfuse
