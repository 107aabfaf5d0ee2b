// Runs IR text on the device under test and holds the results to the interpreter's.
#pragma once

#include <gmock/gmock.h>

#include <stdexcept>

#include "codegen/cpu/backend.h"
#include "compiler/compare.h"
#include "compiler/compile.h"
#include "runtime/cpu/executable.h"
#include "runtime/cuda/executable.h"
#include "tools/debug/scratch.h"

namespace detfuse {

/// An error ends the test, with its message.
inline void Must(const Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}
template <class T>
T Must(StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

inline std::string ErrorOf(const Status& status) {
  return status.ok() ? "OK" : Cat(status.message());
}
template <class T>
std::string ErrorOf(const StatusOr<T>& result) {
  return ErrorOf(result.status());
}

/// Each element may be off by `step`.
StatusOr<double> RelativeError(const Tensor& got, const Tensor& expected, double step = 0);
/// The distance between the neighbouring values of an output that a quantiser gives, or else 0.
double QuantiserStep(const Node& output);

Graph ParseGraph(std::string_view text);

/// A fresh folder, removed at the end.
class TemporaryFolder {
 public:
  const Path& path() const { return *folder_; }

 private:
  ScratchFolder folder_ = Must(CreateScratchFolder());
};

/// Whether `DETFUSE_TEST_DEVICE=cuda` asks for a real GPU in place of the simulator.
bool OnHardware();
/// The simulator's driver. On hardware this ends the test as skipped.
Driver SimulatorOrSkip();
/// The real GPU if the tests run on one, else the simulator's of this architecture. With only two
/// multiprocessors, a block of a persistent kernel takes many tiles.
std::shared_ptr<Gpu> TestGpu(int arch = 80, int multiprocessors = 2);
std::shared_ptr<Gpu> SimulatedGpu(int arch = 80, int multiprocessors = 2);

Tensor Floats(const Ints& shape, const std::vector<float>& values);
Tensor Indices(const Ints& values);
std::vector<float> Elements(const Tensor& tensor);

/// Seeded inputs in the ports' layouts. One called `boxes` holds boxes in and around a 16x16 map,
/// and integers are 0 or 1.
std::vector<Tensor> RandomInputs(const std::vector<Port>& ports, const Bindings& sizes,
                                 uint64_t seed = 1);

/// The same elements, in memory that starts one element past a vector boundary.
Tensor OffByOneElement(const Tensor& tensor);
/// The same elements, with `axis` stepping `factor` times as far, which may be backwards.
Tensor Spread(const Tensor& tensor, int axis, int factor);

/// `options`, with tuned choices that give the graph's convs the candidate of this name.
CompileOptions Forcing(std::string_view text, CompileOptions options, const std::string& name);

/// No spill in a conv, and no word from the compiler.
void ExpectCleanCompilation(const Plan& plan);

/// A graph, compiled and loaded. The simulator has as many multiprocessors as `options.gpu`, if
/// set.
class Subject {
 public:
  explicit Subject(Graph graph, const CompileOptions& options = {});
  explicit Subject(std::string_view text, const CompileOptions& options = {})
      : Subject(ParseGraph(text), options) {}

  const Plan& plan() const { return compiled_.plan; }
  Execution& execution() { return *execution_; }
  /// Only for a GPU.
  const GpuExecutable& on_gpu() const { return dynamic_cast<const GpuExecutable&>(*executable_); }
  std::vector<Tensor> Inputs(const Bindings& sizes = {}) const {
    return RandomInputs(plan().inputs, sizes);
  }

  /// Runs, and expects what the interpreter gives. Allocates `outputs` if there are none.
  std::vector<Tensor> Check(const std::vector<Tensor>& inputs, std::vector<Tensor> outputs = {});

  /// The kernels that the last run launched: "layout + conv_mma; roi_align".
  std::string Launched() const;
  /// Their names as candidates: "mma-64x64; row-2".
  std::string Candidates() const;
  /// Why the last run's guards failed.
  std::string GuardFailures() const;
  /// "rule: reason" for each refusal of the passes.
  std::string Refusals() const;

 private:
  void Expect(const std::vector<Tensor>& outputs, const std::vector<Tensor>& expected) const;
  void CheckOnCpu(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                  const std::vector<Tensor>& expected);
  const std::vector<Choice>& choices() const { return execution_->choices(); }

  Graph graph_;
  double tolerance_;
  Compiled compiled_;
  std::shared_ptr<const Executable> executable_;
  std::unique_ptr<Execution> execution_;
};

inline CompileOptions At(Precision precision, int arch = 80) {
  CompileOptions options{{precision}};
  options.arch = arch;
  return options;
}

/// `options`, for a GPU of so many multiprocessors.
inline CompileOptions Sized(CompileOptions options, int multiprocessors) {
  options.gpu = UsualGpu(options.arch);
  options.gpu->multiprocessors = multiprocessors;
  return options;
}

inline constexpr std::string_view kIsaNames[] = {"portable", "avx2", "avx512"};

/// `options`, in fp32 on the CPU.
inline CompileOptions OnCpu(std::string_view isa = "avx512", CompileOptions options = {}) {
  options.cpu = HostCpu(FindCpu(isa));
  options.precision = Precision::kFp32;
  return options;
}

#define SKIP_WITHOUT_HOPPER() \
  if (TestGpu(90)->info().arch != 90) GTEST_SKIP() << "the GPU is not a Hopper"

/// Skips a test if LLVM was not built, as in the kit, or this machine lacks the instruction set.
#define SKIP_WITHOUT_CPU(name)                                       \
  if (!cpu::FindLlvm().ok() || HostCpu(FindCpu(name)).isa != (name)) \
  GTEST_SKIP() << "no LLVM, or no " << (name)

}  // namespace detfuse
