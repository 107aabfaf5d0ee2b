// A compiled graph, as plain data.
//
// Every size, stride and address in a plan is a `Dim`. Its symbols are the graph's own (`n`,
// `rois`, counts) and those named below, which stand for facts that only a call can tell.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/host_memory.h"
#include "runtime/port.h"

namespace detfuse {

/// One translation unit of kernels.
struct Module {
  std::string name;
  std::string source;    // CUDA or LLVM IR. A hand-written CPU kernel has none.
  std::string assembly;  // PTX, which a GPU loads if it cannot load the binary. Or the CPU's.
  std::string binary;    // A cubin or an object file.
  std::string log;       // The compiler's, with the registers and spills of each kernel.
};

/// A tensor in the memory of a call or a plan.
struct Region {
  DType dtype = DType::kF32;
  Dim base, offset;  // An address, and elements from there. `base` has one symbol.
  Shape shape, strides;

  Dim address() const { return base + offset * SizeOf(dtype); }
};

/// Tells Hopper's copy engine how to load boxes of a tensor of floats, of which it rounds f32 to
/// tf32. Axes go innermost first, and the rows of a box are swizzled over their own width.
struct TmaDescriptor {
  Region tensor;
  Ints box;  // For im2col, the channels and the pixels.
  // For im2col alone, along the width and then the height: the window's strides, and how far its
  // first and last positions lie from the map's first and last pixels.
  Ints steps = {};
  Shape lower = {}, upper = {};
};

/// The work of a conv's kernel, which `waves::Division` shares out.
struct TileWork {
  Dim tiles = 0;
  int steps = 1;        // Through the depth of a tile.
  int most_splits = 1;  // Of a tile in the last wave.
};

/// A kernel has a one-dimensional grid. Its parameters are an array of 64-bit integers and, if it
/// has any, an array of TMA descriptors.
struct Launch {
  int module = 0;
  std::string entry;
  Dim blocks;  // On the CPU, items.
  int threads = 0;
  int shared_bytes = 0;
  std::vector<Dim> arguments;
  Dim scratch_bytes = 0;  // For each thread of the CPU.
  std::vector<TmaDescriptor> descriptors = {};
  TileWork work = {};
};

struct Variant {
  std::string description;
  std::vector<Condition> guard;  // All must hold.
  std::vector<Launch> launches;
  std::vector<int> scratch;  // Buffers that exist only when this variant runs.
  std::string candidate;     // Its name to the tuner, if it is one of the step's candidates.
  bool unproven = false;     // Whether it must pass first-use validation on each machine.
  double predicted_microseconds = 0;  // A candidate's, by the cost model. An artifact has none.
};

/// One fused group.
struct Step {
  std::string name;
  std::string kind;
  std::vector<std::string> ops;
  std::vector<std::string> sources;  // The model's nodes that it computes.
  int load_lanes = 1;
  int epilogue_lanes = 1;
  Dim elements;                   // Of each result. The step is skipped when this is 0.
  std::vector<int> after;         // The steps that must finish first.
  std::vector<Variant> variants;  // The first whose guard holds runs; the last has none.

  // For a step that has candidates: its key in a tuning file, and what a test run fills and
  // compares.
  std::string shape;
  std::vector<Region> reads, writes;

  /// A node of the fused graph, by its position, and where it is stored if it is.
  struct Computed {
    int node;
    std::optional<Region> region;
  };
  std::vector<Computed> computes;  // For the debugging tools. An artifact has none.

  int count = -1;  // Which of the plan's counts it finds, if any. `elements` is then its bound.
};

/// Workspace memory. Buffers that share a slot are never in use together.
struct Buffer {
  Dim bytes;
  int slot = 0;
  bool scratch = false;
};

/// Why a rule of the compiler did not apply, at a cost in speed.
struct Reason {
  std::string rule;
  std::vector<std::string> ops;
  std::vector<std::string> nodes;  // The same ops, with their names.
  std::string reason;
};

/// An artifact stores a plan's fields, so a change here is a new version of that file.
struct Plan {
  int arch = 0;  // 80 for sm_80, and 0 for the CPU.
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Condition> requirements;  // A call that breaks one is refused.
  HostMemory constants;                 // Weights, in the form that the kernels read.
  int64_t constant_bytes = 0;
  std::vector<Buffer> buffers;
  std::vector<Module> modules;
  std::vector<Step> steps;
  bool counts_invalid_boxes = false;

  /// Whether it needs more than the rest of its kind have: the features of `sm_NNa`, or VNNI.
  bool specific = false;
  int compiler_version = 0;  // NVRTC's: 13000 for 13.0.
  /// These differ from the ports above only in type and layout, and only under `--native-edges`.
  std::vector<Port> model_inputs = {}, model_outputs = {};
  std::vector<std::pair<std::string, int64_t>> typical_sizes = {};  // Of the symbols.
  std::vector<Reason> refusals = {};

  std::vector<Count> counts = {};  // In the order of their steps.
  /// On a GPU, the 64-bit words in which kernels find the arguments that follow from counts.
  int64_t table_words = 0;
  bool checks_indices = false;  // Whether a kernel may find an index out of range.
  /// On a GPU, the 32-bit counters by which the blocks of a kernel learn of each other's progress.
  /// A kernel finds its own at 0, and leaves them at 0.
  int64_t tickets = 0;

  std::string isa = {};  // The CPU's instruction set.
  /// If the constants are mapped from a file, this fails once that file has been written over.
  std::function<Status()> check_constants = nullptr;

  bool on_cpu() const { return arch == 0; }
};

/// `sm_90a`, or `avx2`.
inline std::string ArchName(const Plan& plan) {
  return plan.on_cpu() ? plan.isa : Cat("sm_", plan.arch, plan.specific ? "a" : "");
}
inline std::string ArchNames(const std::vector<Plan>& plans) { return Join(plans, ", ", ArchName); }

/// The alignment of the constants and of every buffer.
inline constexpr int kBufferAlignment = 256;

/// The symbols of call-time facts. Their dots keep them apart from a graph's symbols.
namespace symbols {

inline std::string Input(int index) { return Cat("input.", index); }
inline std::string Output(int index) { return Cat("output.", index); }
/// `Input(i)` and `Output(i)` are addresses; this is one of that tensor's strides, in elements.
/// An axis of extent 1 has stride 0, whatever the caller says.
inline std::string Stride(const std::string& port, int axis) { return Cat(port, ".stride", axis); }
inline std::string Buffer(int index) { return Cat("buffer.", index); }
inline constexpr char kConstants[] = "plan.constants";
/// The address of the 32-bit count of invalid boxes.
inline constexpr char kInvalidBoxes[] = "plan.invalid_boxes";
/// Likewise, of the indices that were out of range.
inline constexpr char kBadIndices[] = "plan.bad_indices";
/// The address of the 64-bit value of a count. It is 0 until the count's step stores it.
inline std::string AddressOf(const std::string& count) { return Cat(count, ".address"); }
/// The address of the table of arguments. A test run has none, and passes every argument itself.
inline constexpr char kTable[] = "plan.table";
inline constexpr char kTickets[] = "plan.tickets";  // The address of the first.
/// The architecture of the GPU that runs the plan, which may be later than the plan's own. Only
/// guards hold it.
inline constexpr char kArch[] = "gpu.arch";
inline constexpr char kMultiprocessors[] = "gpu.multiprocessors";

}  // namespace symbols

}  // namespace detfuse
