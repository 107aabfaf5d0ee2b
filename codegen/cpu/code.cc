#include "codegen/cpu/code.h"

#include "codegen/cpu/math.h"
#include "codegen/prebuilt.h"

namespace detfuse::cpu {

// A transposed block has more rows than the CPU's own prefetcher follows.
constexpr int kBlockLookahead = 64;

Value AddressOf(const Memory& memory, const Values& at) {
  Value offset = 0;
  for (size_t axis = 0; axis < at.size(); ++axis) offset = offset + at[axis] * memory.strides[axis];
  return memory.base + offset;
}

Code::Code(const Schedule& schedule, const Allocator& allocator, const Cpu& cpu, int lanes)
    : Function(cpu.lanes == 16),
      schedule(schedule),
      allocator(allocator),
      cpu(cpu),
      lanes(lanes),
      item(Named("%item", "i64")) {}

Value Code::Size(const Dim& dim) {
  if (dim.constant()) return Typed(*dim.constant(), "i64");
  const auto [entry, fresh] = loaded_.try_emplace(dim);
  if (fresh) {
    entry->second =
        AtEntry([&] { return Load(Named("%arguments", "ptr", "i64") + arguments_.size()); });
    arguments_.push_back(dim);
  }
  return entry->second;
}

Value Code::Lookup(const Shape& table, const Value& index) {
  if (std::ranges::count(table, table[0]) == std::ssize(table)) return Size(table[0]);
  const Value first = Named("%arguments", "ptr", "i64") + arguments_.size();
  arguments_.insert(arguments_.end(), table.begin(), table.end());
  return Load(first + index);
}

Value Code::Pointer(const Value& address, std::string_view element) {
  return Named(Cast("inttoptr", address, "ptr").name, "ptr", element);
}

Value Code::TakeComponent(const Dim& extent) {
  items_ = items_ * extent;
  Value component = Typed(item % Size(extent), "i64");
  item = item / Size(extent);
  return component;
}

Value Code::Scratch(const Dim& count, std::string_view element) {
  const Value start = Named("%scratch", "ptr", "i8") + Size(scratch_bytes_);
  scratch_bytes_ = scratch_bytes_ + RoundUp(count * (element == "i64" ? 8 : 4), 64);
  return Named(start.name, "ptr", element);
}

void Code::Once(const Value& key, const std::function<void()>& fill) {
  If(Load(header()) != key + 1, [&] {
    Store(header(), key + 1);
    fill();
  });
}

Memory Code::MemoryOf(const Access& access, int axis) {
  Shape strides = StridesAlong(access, axis);
  if (access.view.shape[axis] == 1) strides[axis] = 1;
  if (access.second_lanes > 1) strides[schedule.second_axis] = 1;
  const DType type = access.view.dtype;
  return {Pointer(Size(access.view.address()), StoredAs(type)), type, Sizes(strides)};
}

bool Code::Flattens() {
  const int last = schedule.shape().size() - 1;
  Decision decision = Decision::Yes();
  std::vector<Section> sections = schedule.branches;
  sections.push_back(schedule.body);
  for (Section& section : sections) {
    const auto samples = [](const Node* node) {
      return node->is(OpKind::kSampler) && !node->is(op::kTakeChannels);
    };
    if (last == 0 || section.shape[last] == 1 || section.shape[last - 1] == 1 ||
        std::ranges::any_of(section.nodes, samples))
      return false;
    section.loads.insert(section.loads.end(), section.stores.begin(), section.stores.end());
    for (const Access& access : section.loads) {
      const View& view = access.view;
      if (access.sampler ||
          view.defaults.strides[last - 1] != view.defaults.strides[last] * view.shape[last])
        return false;
      decision.Require({Cat("stride ", last - 1, " of ", view.label), view.strides[last - 1],
                        Condition::Relation::kEquals, view.strides[last] * view.shape[last]});
    }
  }
  if (!decision || (!schedule.allows_guard && !decision.guard().empty())) return false;
  guard_ = decision.guard();
  return true;
}

Value Code::Mask(const Value& count) {
  if (count.known >= lanes) return true;
  return Iota("i32", lanes) < Cast("trunc", Typed(Min(count, lanes), "i64"), "i32");
}

void Code::ForEachRun(const Span& span,
                      const std::function<void(const Value&, const Value&)>& body) {
  const bool whole = span.whole || span.count.known.value_or(1) % lanes == 0;
  For(0, span.count, lanes,
      [&](const Value& offset) { body(offset, whole ? true : Mask(span.count - offset)); });
}

Chunk Code::ChunkAt(int axis, const Dim& extent, int64_t size, const Value& index) {
  const Value start = index * size;
  const Value count = extent.IsKnownMultipleOf(size) ? size : Min(Size(extent) - start, size);
  return {{axis, count, extent.IsKnownMultipleOf(lanes) && size % lanes == 0}, start};
}

Value Code::Read(const Memory& memory, const Run& run, const Value& inside) {
  constexpr int kMaxSkipped = 4;
  const Value first = AddressOf(memory, run.at),
              stride = lanes == 1 ? 1 : memory.strides[run.axis] * run.step;
  const int64_t step = stride.known.value_or(-1);
  if (step < 0 || step > kMaxSkipped)
    return Widen(Load(first + Iota("i64", lanes) * stride, lanes, run.mask & inside), memory.dtype);
  const Value from = Select(inside, first, Zeros(first.element));
  if (step == 0) return Select(run.mask, Widen(Load(from), memory.dtype), 0);
  if (step == 1) return Widen(Load(from, lanes, run.mask), memory.dtype);
  // A few plain loads, of which every so many lanes are kept, beat a gather.
  const Value mask = Shuffle(Typed(run.mask, "i1", lanes), false, lanes * step,
                             [&](int i) { return i % step == 0 ? i / step : lanes; });
  const Value all = Load(from, lanes * step, mask);
  return Widen(Shuffle(all, all, lanes, [&](int i) { return i * step; }), memory.dtype);
}

void Code::Write(const Memory& memory, const Run& run, const Value& wide) {
  const Value first = AddressOf(memory, run.at),
              stride = lanes == 1 ? 1 : memory.strides[run.axis] * run.step;
  const Value stored = Narrow(Typed(wide, wide.scalar, lanes), memory.dtype);
  Store(stride.is(1) ? first : first + Iota("i64", lanes) * stride, stored, run.mask);
}

// Each round swaps the off-diagonal corners of squares half as large.
Values Code::Transpose(Values block) {
  for (int size = lanes / 2; size > 0; size /= 2) {
    for (int i = 0; i < lanes; ++i) {
      if ((i & size) != 0) continue;
      const Value a = Typed(block[i], "float", lanes), b = block[i + size];
      block[i] = Shuffle(a, b, lanes, [&](int l) { return l & size ? lanes + l - size : l; });
      block[i + size] =
          Shuffle(a, b, lanes, [&](int l) { return l & size ? lanes + l : l + size; });
    }
  }
  return block;
}

Values Code::ReadBlock(const Memory& memory, const Values& at, const Span& first,
                       const Span& second) {
  const Value mask = second.whole ? true : Mask(second.count);
  Values block;
  for (int i = 0; i < lanes; ++i) {
    Prefetch(AddressOf(memory, Moved(at, first.axis, i)) + kBlockLookahead);
    block.push_back(Read(memory, {Moved(at, first.axis, i), second.axis, mask},
                         first.whole ? true : i < first.count));
  }
  return Transpose(block);
}

void Code::WriteBlock(const Memory& memory, const Values& at, const Span& first, const Span& second,
                      Values block) {
  const Value mask = second.whole ? true : Mask(second.count);
  block = Transpose(block);
  for (int i = 0; i < lanes; ++i) {
    If(first.whole ? true : i < first.count, [&] {
      Prefetch(AddressOf(memory, Moved(at, first.axis, i)) + kBlockLookahead);
      Write(memory, {Moved(at, first.axis, i), second.axis, mask}, block[i]);
    });
  }
}

void Code::Prepare(const std::string& entry, const Dim& items, Shape arguments) {
  kernels_.emplace_back(HandWritten(entry, items, std::move(arguments))).role = entry;
}

std::vector<Kernel> Code::Finish() {
  const std::string entry = Cat(schedule.family->name);
  const bool vnni = cpu.has_vnni() && schedule.anchor && schedule.anchor->is(op::kIntegerConv);
  // Spilt vectors would otherwise straddle lines of the cache.
  const std::string header = Cat(
      "@", entry, "(ptr noalias readonly %arguments, i64 %item, ptr noalias %scratch) nounwind ",
      "alignstack(64) ", R"("min-legal-vector-width"=")", cpu.lanes * 32, R"(")",
      vnni ? Cat(R"( "target-features"=")", cpu.extension, R"(")") : "");
  const Launch launch{
      .entry = entry, .blocks = items_, .arguments = arguments_, .scratch_bytes = scratch_bytes_};
  kernels_.push_back({{entry, Text(header)}, launch, guard_});
  return std::move(kernels_);
}

}  // namespace detfuse::cpu
