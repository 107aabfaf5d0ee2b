// Convs that move down strips of a map, row by row: one alone, or a chain in which each writes
// into the ring that the next reads, so that their maps never leave the cache. A thread that takes
// the next work item of a strip goes on with its rings as they are. One that starts anew computes
// again the rows that the windows reach, to the same bits.
#include "codegen/cpu/emit.h"
#include "codegen/cpu/row_conv.h"
#include "codegen/cpu/section.h"
#include "codegen/cpu/strips.h"

namespace detfuse::cpu {
namespace {

// Copies a row of the first stage's map, or computes it by its prologue.
void LoadRow(Code& code, const Ring& ring, const Value& n, const Value& row) {
  const auto& [first, end] = ring.columns();
  const Value channels = code.Size(code.schedule.map().view.shape[1]);
  if (ring.planar) {
    return code.For(channels, [&](const Value& c) {
      code.ForEachRun({3, end - first}, [&](const Value& x, const Value& mask) {
        Store(ring.At(row, first + x) + c * ring.channel_pitch,
              ReadMap(code, {{n, c, row, first + x}, 3, mask}), mask);
      });
    });
  }
  code.For(first, end, 1, [&](const Value& x) {
    code.ForEachRun({1, channels}, [&](const Value& c, const Value& mask) {
      Store(ring.At(row, x) + c, ReadMap(code, {{n, c, row, x}, 1, mask}));
    });
  });
}

}  // namespace

void EmitStrips(Code& code, std::span<const Schedule> chained) {
  std::vector<Schedule> stages = {code.schedule};
  stages.insert(stages.end(), chained.begin(), chained.end());
  const Strips strips = PlanStrips(stages, code.cpu);
  const int last = stages.size() - 1;
  const Shape& shape = stages[last].shape();

  const Value item = code.item;
  const Chunk band = code.TakeChunk(2, shape[2], strips.band);
  const Dim across = CeilDiv(shape[3], strips.columns[last]);
  const Value strip = code.TakeComponent(across), n = code.TakeComponent(shape[0]);
  // Strips of about one width, in whole passes.
  const Value width = code.Size(shape[3]), unit = code.Size(across) * strips.pass;
  const Value each = (width + unit - 1) / unit * strips.pass;

  std::vector<Range> columns(stages.size(), {strip * each, Min((strip + 1) * each, width)});
  std::vector<std::optional<Ring>> rings(stages.size());
  for (int i = last; i >= 0 && strips.rings[i]; --i) {
    rings[i].emplace(code, *stages[i].anchor, *strips.rings[i], columns[i]);
    if (i > 0) columns[i - 1] = rings[i]->columns();
  }
  code.If((band.start == 0) | (Load(code.header()) != item), [&] {
    for (const std::optional<Ring>& ring : rings) {
      if (ring) ring->Clear();
    }
  });
  Store(code.header(), item + 1);

  const std::function<void(int, const Value&)> compute = [&](int i, const Value& y) {
    const Ring* from = rings[i] ? &*rings[i] : nullptr;
    if (from) {
      from->Fill(y, [&](const Value& row) {
        i == 0 ? LoadRow(code, *from, n, row) : compute(i - 1, row);
      });
    }
    code.schedule = stages[i];
    EmitRow(code, {n, y, columns[i], strips.columns[i], from, i == last ? nullptr : &*rings[i + 1],
                   i == 0 && stages[0].prologue.nodes.empty()});
  };
  code.If(columns[last].first < width, [&] {
    code.For(band.start, band.start + band.count, 1, [&](const Value& y) { compute(last, y); });
  });
  code.schedule = stages[0];
}

}  // namespace detfuse::cpu
