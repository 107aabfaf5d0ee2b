// The launches of `arg_max`, `top_k`, `nonzero` and `nms`, whose arguments are the same on both
// back ends.
#include <bit>

#include "codegen/families.h"
#include "codegen/prebuilt.h"
#include "ops/embedded.h"
#include "ops/selection.h"
#include "runtime/cpu/selection.h"
#include "runtime/device/selection_arguments.cuh"

namespace detfuse {
namespace {

using selection::kAxes;
static_assert(kAxes == kMaxRank);

// A template of `codegen/cuda/device/`, and what it is compiled with.
class DeviceTemplate {
 public:
  DeviceTemplate(std::string header, std::string arguments, DType type, int threads)
      : header_(std::move(header)), arguments_(std::move(arguments)), threads_(threads) {
    Name("T", type);
    Define("kThreads", threads);
  }

  void Name(std::string_view name, DType type) {
    constants_ += Cat("  using ", name, " = ", type, ";\n");
  }
  void Define(std::string_view name, int64_t value) {
    constants_ += Cat("  static constexpr int ", name, " = ", value, ";\n");
  }

  Kernel Launch(const std::string& entry, std::string_view function, const Dim& blocks,
                const Shape& arguments) const {
    const std::string source = Cat(
        "#include \"codegen/cuda/device/", header_, "\"\n\nusing Arguments = ", arguments_,
        ";\n\nstruct P {\n", constants_, "};\n\nextern \"C\" __global__ void __launch_bounds__(",
        threads_, ", 1) ", entry, "(const Arguments a) {\n  ", function, "<P>(a);\n}\n");
    return {{entry, InlineIncludes(source, EmbeddedFiles())},
            {.entry = entry, .blocks = blocks, .threads = threads_, .arguments = arguments}};
  }

 private:
  std::string header_, arguments_, constants_;
  int threads_;
};

// The least power of two from `least` to `most` that covers `work`, which may be symbolic.
int Covering(const Dim& work, int least, int most) {
  return std::bit_ceil<unsigned>(std::clamp<int64_t>(work.Range({}, {}).most, least, most));
}

// For a kernel that is not named after its family.
Kernel WithRole(Kernel kernel) {
  kernel.role = kernel.launch.entry;
  return kernel;
}

// These axes of `values`, and then `filler` for all that a tensor might have.
Shape Padded(const Shape& values, const Ints& axes, int64_t filler) {
  Shape padded = ListOf(axes, [&](int64_t axis) { return values[axis]; });
  padded.resize(kAxes, filler);
  return padded;
}

void AppendAxes(Shape& arguments, View view, const Ints& axes) {
  view.strides = Padded(view.strides, axes, 0);
  AppendView(arguments, view);
}

void Append(Shape& arguments, const Shape& more) {
  arguments.insert(arguments.end(), more.begin(), more.end());
}

const View& ResultOf(const Schedule& schedule) { return schedule.body.stores[0].view; }

Dim TotalOf(const Node& node) { return Dim::Symbol(symbols::AddressOf(CountOf(node).symbol)); }

// The rows of `arg_max` or `top_k`.
struct Rows {
  explicit Rows(const Schedule& schedule) : x(schedule.map().view) {
    const Node& node = *schedule.anchor;
    const int64_t searched = node.get(attr::kAxis);
    for (int64_t axis = std::ssize(x.shape) - 1; axis >= 0; --axis) {
      if (axis == searched || x.shape[axis] == 1) continue;
      axes.insert(x.defaults.strides[axis] == 1 ? axes.begin() : axes.end(), axis);
      count = count * x.shape[axis];
    }
    axes.insert(axes.begin(), searched);
    extents = Padded(x.shape, axes, 1);
    AppendAxes(arguments, x, axes);
    AppendAxes(arguments, ResultOf(schedule), axes);
    Append(arguments, extents);
    const bool finds = node.is(op::kArgMax);
    Append(arguments, {count, node.type.shape[searched], node.get(attr::kLargest),
                       finds && node.get(attr::kLast), finds && node.get(attr::kSkipsNan)});
  }

  DeviceTemplate OnDevice(int threads) const {
    DeviceTemplate code("ranking.cuh", "RowArguments", x.dtype, threads);
    code.Define("kRank", std::ssize(axes));
    return code;
  }

  const View& x;
  Ints axes;
  Dim count = 1;
  Shape extents, arguments;
};

std::vector<Kernel> LaunchArgMax(bool cpu, const Schedule& schedule, const Allocator&) {
  constexpr int kThreads = 256;
  const Rows rows(schedule);
  if (cpu) {
    const Dim planes = Product({rows.extents.begin() + 2, rows.extents.end()});
    return {
        HandWritten("arg_max", CeilDiv(rows.extents[1], kSearchedRows) * planes, rows.arguments)};
  }
  // Neighbouring threads read neighbouring elements, and the threads of a team several each.
  const bool rows_fastest = rows.axes.size() > 1 && rows.x.defaults.strides[rows.axes[1]] == 1;
  const int widest = rows_fastest ? kThreads / Covering(rows.count, 1, 32)
                     : rows.extents[0].constant() || rows.count.constant() ? kThreads
                                                                           : 32;
  const int team = Covering(rows.extents[0] / (rows_fastest ? 32 : 4), 1, widest);
  DeviceTemplate code = rows.OnDevice(kThreads);
  code.Define("kTeam", team);
  code.Define("kRowsFastest", rows_fastest);
  return {code.Launch("arg_max", "ArgMax", CeilDiv(rows.count, kThreads / team), rows.arguments)};
}

// A block that ranks a row has room for four ranks for each thread.
int RankingThreads(const Dim& length) { return Covering(CeilDiv(length, 2), 32, 512); }

std::vector<Kernel> LaunchTopK(bool cpu, const Schedule& schedule, const Allocator&) {
  const Rows rows(schedule);
  if (!cpu) {
    return {rows.OnDevice(RankingThreads(rows.extents[0]))
                .Launch("top_k", "TopK", rows.count, rows.arguments)};
  }
  Kernel kernel = HandWritten("top_k", rows.count, rows.arguments);
  const Dim ranks = Min(schedule.anchor->get(attr::kCount) * 2, rows.extents[0]) + kSpareRanks;
  const int64_t size =
      rows.x.dtype == DType::kI64 ? sizeof(selection::WideRank) : sizeof(selection::Rank);
  kernel.launch.scratch_bytes = RoundUp(ranks * size, kScratchHeaderBytes);
  return {kernel};
}

std::vector<Kernel> LaunchNonZero(bool cpu, const Schedule& schedule, const Allocator& allocator) {
  constexpr int kMaxParts = 1024;  // Each adds up the counts of those before it.
  const View& x = schedule.map().view;
  Ints axes = AllAxes(x.shape.size());
  std::ranges::reverse(axes);
  const Dim elements = Product(x.shape);
  const Dim parts = Min(CeilDiv(elements, cpu ? 1 << 16 : 1 << 12), kMaxParts);
  const bool whole = parts.Range({}, {}).most <= 1;
  Shape arguments;
  AppendAxes(arguments, x, axes);
  AppendView(arguments, ResultOf(schedule));
  Append(arguments, Padded(x.shape, axes, 1));
  Append(arguments, {std::ssize(axes), elements, parts, whole ? 0 : allocator.scratch(parts * 2),
                     TotalOf(*schedule.anchor)});
  DeviceTemplate code("nonzero.cuh", "NonZeroArguments", x.dtype, Covering(elements, 32, 512));
  code.Define("kRank", std::ssize(axes));
  const auto launch = [&](const std::string& entry, std::string_view function, const Dim& blocks) {
    return cpu ? HandWritten(entry, blocks, arguments)
               : code.Launch(entry, function, blocks, arguments);
  };
  const Kernel write = launch("nonzero", "WriteNonZero", parts);
  if (whole) return {write};
  // No part needs the count of the last.
  return {WithRole(launch("nonzero_count", "CountNonZero", Max(parts - 1, 0))), write};
}

std::vector<Kernel> LaunchNms(bool cpu, const Schedule& schedule, const Allocator& allocator) {
  const Node& node = *schedule.anchor;
  const std::vector<Access>& loads = schedule.anchor_loads;
  const View &boxes = loads[NmsOperands::kBoxes].view, &scores = loads[NmsOperands::kScores].view;
  const Dim lists = scores.shape[0] * scores.shape[1], length = scores.shape[2],
            room = MostPerClass(node);
  Shape arguments;
  AppendView(arguments, boxes);
  AppendView(arguments, scores);
  const NmsOperands optional(node);
  for (const int scalar : {NmsOperands::kIou, optional.threshold, optional.most}) {
    const View& view = loads[scalar].view;
    Append(arguments, {scalar == 0 ? 0 : view.address(), static_cast<int>(view.dtype), 0});
  }
  AppendView(arguments, ResultOf(schedule));
  const Dim kept = allocator.scratch(lists * (room + 1));
  Append(arguments, {lists, scores.shape[1], length, room, static_cast<int>(node.get(attr::kBoxes)),
                     kept, kept + lists * room * 4, TotalOf(node)});
  if (cpu) {
    Kernel choose = HandWritten("nms", lists, arguments);
    choose.launch.scratch_bytes = RoundUp((room + kBoxesInGroup) * sizeof(selection::Box) +
                                              (length + kSpareRanks) * sizeof(selection::Rank),
                                          kScratchHeaderBytes);
    return {choose, WithRole(HandWritten("nms_pack", 1, arguments))};
  }
  DeviceTemplate code("nms.cuh", "NmsArguments", scores.dtype, RankingThreads(length));
  code.Name("Corner", boxes.dtype);
  code.Define("kOneList", lists == 1);
  const Kernel choose = code.Launch("nms", "Suppress", lists, arguments);
  if (lists == 1) return {choose};
  return {choose, WithRole(code.Launch("nms_pack", "PackKept", lists, arguments))};
}

}  // namespace

void AddSelectionFamilies(std::vector<Family>& table, int arch) {
  for (const auto& [id, launch] : {std::pair(op::kArgMax, &LaunchArgMax),
                                   {op::kTopK, LaunchTopK},
                                   {op::kNonZero, LaunchNonZero},
                                   {op::kNms, LaunchNms}}) {
    AddForEach(
        table, {id},
        {.features = kNoEpilogue,
         .schedule =
             [](Schedule& schedule, const LaneLimits& limits) {
               return schedule.body.nodes.size() == 1 ? 1 : ScheduleElementwise(schedule, limits);
             },
         .emit = std::bind_front(launch, arch == 0)});
  }
}

}  // namespace detfuse
