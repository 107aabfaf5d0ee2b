// No two threads write one element of the result, so that a scatter is deterministic. Its updates
// are numbered from 1 along each line: the indexed axes, at one position of the others. Each place
// gets the list of its updates, or only the last if that replaces it. The result then follows them.
#include "codegen/cuda/indexing.h"

namespace detfuse {
namespace {

constexpr int kThreads = 256;

class Scatter {
 public:
  Scatter(const Schedule& schedule, const Allocator& allocator)
      : schedule_(schedule),
        updates_(schedule.anchor_loads[1]),
        step_(StepOf(schedule.anchor->get(attr::kScatterMode))),
        lines_(updates_.view.shape),
        places_(lines_.size(), 1) {
    for (int axis = lines_.size() - 1; axis >= 0; --axis) {
      if (IsIndexed(*schedule.anchor, axis)) {
        along_line_.push_back({axis, std::exchange(lines_[axis], 1), 1});
        places_[axis] = schedule.shape()[axis];
      } else if (ScattersRows(schedule, axis)) {
        lines_[axis] = 1;  // They share their lists.
      }
    }
    heads_ = allocator.scratch(Product(lines_) * Product(places_) * 2);
    if (step_) links_ = allocator.scratch(Product(lines_) * CountIndices(along_line_) * 2);
  }

  Kernel Clear() const {
    KernelSource source(schedule_, 1);
    const Dim count = Product(lines_) * Product(places_);
    source.Line("if (ThreadIndex() < ", source.Long(count), ") Global<u64>(", source.Long(heads_),
                ")[ThreadIndex()] = 0;");
    return source.Finish("access.cuh", CeilDiv(count, kThreads), kThreads, 0, "scatter_clear");
  }

  // A thread for each update or, where their order matters, for each line.
  Kernel List() const {
    KernelSource source(schedule_, 1);
    const Dim length = CountIndices(along_line_);
    const Dim any = Min(Product(updates_.view.shape), 1) * Min(Product(places_), 1);
    const Dim threads = Product(lines_) * (step_ ? 1 : length) * any;
    FindCoordinate(source, "ThreadIndex()", threads, RunsOf(lines_, schedule_.axis));
    FindLists(source);
    source.Line("const int count = 1;");
    source.Line("for (u64 number = ", step_ ? source.Long(length) : "index + 1",
                "; number > index; --number) {");
    source.Line("  find_update(number - 1, i);");
    source.Line("  u64* head = heads;");
    source.Line("  i64 at[1];");
    const Shape strides = DenseStrides(places_, Layout::kRowMajor);
    const std::string bad = source.Long(Dim::Symbol(symbols::kBadIndices));
    int64_t axis = schedule_.anchor->get(attr::kAxis);
    for (const Access& indices : ScatterIndices(schedule_)) {
      source.Line("  ", source.Transfer(indices, axis, 1, false, "at"), ";");
      source.Line("  if (!Wrap(at[0], ", source.Long(places_[axis]), ", Global<u32>(", bad,
                  "))) continue;");
      source.Line("  head += at[0] * ", source.Long(strides[axis++]), ";");
    }
    source.Line(step_ ? "  links[number - 1] = *head, *head = number;"
                      : "  atomicMax(head, number);");
    source.Line("}");
    return source.Finish("gather.cuh", CeilDiv(threads, kThreads), kThreads, 0, "scatter_list");
  }

  Kernel Write() const {
    constexpr Named<FormulaKind> kFunctions[] = {{FormulaKind::kAdd, "Add"},
                                                 {FormulaKind::kMul, "Mul"},
                                                 {FormulaKind::kMin, "Min"},
                                                 {FormulaKind::kMax, "Max"}};
    const int axis = schedule_.axis, run = std::max(schedule_.load_lanes, schedule_.epilogue_lanes);
    KernelSource source(schedule_, run);
    const Dim threads = FindRunOfResult(source, schedule_, run);
    FindLists(source);
    source.Line(IsFloat(updates_.view.dtype) ? "f32" : "i64", " run[", run, "], update[", run,
                "];");
    source.Line(source.Transfer(schedule_.map(), axis, run, false, "run"), ";");
    std::string reached = "true";
    for (int i = 0; i < std::ssize(lines_); ++i) {
      if (!IsIndexed(*schedule_.anchor, i) && updates_.view.shape[i] != schedule_.shape()[i])
        reached += Cat(" && i[", i, "] < ", source.Long(updates_.view.shape[i]));
    }
    source.Line("u64 number = ", reached, " ? heads[", FlatIndex(source, places_), "] : 0;");
    source.Line("const int* place = i;");
    source.Line("for (; number != 0; number = ", step_ ? "links[number - 1]" : "0", ") {");
    source.Line("  int i[", lines_.size(), "];");
    source.Line("  for (int k = 0; k < ", lines_.size(), "; ++k) i[k] = place[k];");
    source.Line("  find_update(number - 1, i);");
    source.Line("  ", source.Transfer(updates_, axis, run, false, "update"), ";");
    source.Line("  for (int l = 0; l < ", run, "; ++l) run[l] = ",
                step_ ? Cat(NameIn(kFunctions, *step_), "(run[l], update[l]);") : "update[l];");
    source.Line("}");
    source.Line(source.Transfer(schedule_.body.stores[0], axis, run, true, "run"), ";");
    return source.Finish("access.cuh", CeilDiv(threads, kThreads), kThreads);
  }

 private:
  // That of `i` in `shape`, along whose axes of extent 1 it may be anything.
  static std::string FlatIndex(KernelSource& source, const Shape& shape) {
    const Shape strides = DenseStrides(shape, Layout::kRowMajor);
    std::string text = "0";
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] != 1) text += Cat(" + i[", axis, "] * ", source.Long(strides[axis]));
    }
    return text;
  }

  // For the line of `i`: each place's first update, each update's next, and where an update lies.
  void FindLists(KernelSource& source) const {
    source.Line("const i64 line = ", FlatIndex(source, lines_), ";");
    const auto declare = [&](std::string_view name, const Dim& address, const Dim& length) {
      const std::string all = source.Long(address);
      source.Line("u64* ", name, " = Global<u64>(", all, ") + line * ", source.Long(length), ";");
    };
    declare("heads", heads_, Product(places_));
    if (step_) declare("links", links_, CountIndices(along_line_));
    const auto clear = [](const IndexComponent& it) { return Cat("i[", it.axis, "] = 0; "); };
    source.Line("const auto find_update = [&](u64 index, int* i) { ", Join(along_line_, "", clear),
                source.TakeComponents(along_line_), "};");
  }

  const Schedule& schedule_;
  const Access& updates_;
  const std::optional<FormulaKind> step_;
  Shape lines_, places_;  // The first is 1 on the indexed axes, and the second on the others.
  std::vector<IndexComponent> along_line_;
  Dim heads_, links_;
};

}  // namespace

std::vector<Kernel> EmitScatter(const Schedule& schedule, const Allocator& allocator) {
  const Scatter scatter(schedule, allocator);
  return {scatter.Clear(), scatter.List(), scatter.Write()};
}

}  // namespace detfuse
