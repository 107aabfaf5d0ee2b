#include "codegen/cpu/items.h"

namespace detfuse::cpu {

std::vector<int> WideAxes(const Shape& shape, int first, int skipped) {
  std::vector<int> axes;
  if (first != skipped) axes.push_back(first);
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    if (axis != first && axis != skipped && shape[axis] != 1) axes.push_back(axis);
  }
  return axes;
}

std::vector<Chunk> TakeChunks(Code& code, const Shape& shape, const std::vector<int>& axes,
                              int64_t room, int64_t least) {
  return ListOf(axes, [&](int axis) {
    const int64_t most = std::max(room, std::exchange(least, 1));
    const int64_t unit = most >= code.lanes ? code.lanes : 1;  // As transposed blocks have.
    const int64_t extent = shape[axis].constant().value_or(0);
    const int64_t size = extent == 0      ? most / unit * unit
                         : extent <= most ? extent
                                          : EvenTile(extent, most / unit * unit, unit);
    room = size == extent ? room / size : 1;
    return code.TakeChunk(axis, shape[axis], size);
  });
}

void ForEachIndex(Code& code, const Values& at, std::span<const Chunk> chunks,
                  const std::function<void(const Values&)>& visit) {
  if (chunks.empty()) return visit(at);
  const Chunk& outer = chunks.back();
  code.For(outer.count, [&](const Value& i) {
    ForEachIndex(code, Moved(at, outer.axis, outer.start + i), chunks.first(chunks.size() - 1),
                 visit);
  });
}

}  // namespace detfuse::cpu
