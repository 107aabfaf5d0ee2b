#include "tools/placement.h"

#include "base/host_memory.h"
#include "base/names.h"
#include "ir/lexer.h"

namespace detfuse {
namespace {

StatusOr<Tensor> Room(const Tensor& like, const Placement& placement) {
  constexpr int64_t kAlignment = 16, kMaxBytes = int64_t{1} << 32;

  Tensor room{like.dtype, like.shape, placement.strides};
  const auto [begin, end] = room.span();
  if (begin < -kMaxBytes || end > kMaxBytes)
    return InvalidArgumentError("its strides reach past the limit of ", kMaxBytes, " bytes");
  const auto round_up = [](int64_t bytes) { return *RoundUp(bytes, kAlignment).constant(); };
  const int64_t first = round_up(-begin) + placement.offset * SizeOf(like.dtype) % kAlignment;
  ASSIGN_OR_RETURN(const HostMemory memory, AllocateFenced(round_up(first + end)));
  room.data = memory.get() + first;
  room.owner = memory;
  return room;
}

}  // namespace

StatusOr<Placement> ParsePlacement(const std::string& text) {
  Lexer lexer(text);
  Placement placement;
  bool numbers = true;
  const auto number = [&] {
    const StatusOr<int64_t> next = lexer.Integer();
    numbers &= next.ok();
    return next.value_or(0);
  };
  for (bool more = !lexer.AtEnd() && !lexer.Peek('+'); more; more = lexer.Accept(","))
    placement.strides.push_back(number());
  if (lexer.Accept("+")) placement.offset = number();
  if (numbers && lexer.AtEnd() && placement.offset >= 0 && placement.offset <= kMaxExtent)
    return placement;
  return InvalidArgumentError(Quoted(text),
                              " is not a list of strides, and then +OFFSET if there is one");
}

std::string ToString(const Placement& placement) {
  return Cat(Join(placement.strides, ","), placement.offset == 0 ? "" : Cat("+", placement.offset));
}

Status CheckPlacements(const Placements& placements, const std::vector<Port>& inputs,
                       const std::vector<Port>& outputs) {
  std::vector<std::string> names;
  for (const auto* ports : {&inputs, &outputs}) {
    for (const auto& [name, type] : *ports) {
      names.push_back(name);
      const auto given = placements.find(name);
      if (given == placements.end() || std::ssize(given->second.strides) == type.rank()) continue;
      return InvalidArgumentError("--strides of ", Quoted(name), ": it has ", type.rank(),
                                  " axes but ", given->second.strides.size(), " strides");
    }
  }
  for (const auto& [name, placement] : placements) {
    if (!Contains(names, name))
      return InvalidArgumentError("--strides: there is no input or output ", Quoted(name),
                                  NearNames(name, names));
  }
  return {};
}

Status Place(std::vector<Tensor>& tensors, const std::vector<Port>& ports,
             const Placements& placements, bool fenced, bool keep_elements) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto found = placements.find(ports[i].name);
    if (found == placements.end() && !fenced) continue;
    const std::string where = Cat("--strides of ", Quoted(ports[i].name));
    ASSIGN_OR_RETURN(Tensor room, Annotate(Room(tensors[i], found == placements.end()
                                                                ? Placement{tensors[i].strides}
                                                                : found->second),
                                           where));
    if (keep_elements) {
      CopyElements(tensors[i], room);
      if (found != placements.end() && ToBytes(room) != ToBytes(tensors[i]))
        return InvalidArgumentError(where, ": they put different elements in one place");
    }
    tensors[i] = std::move(room);
  }
  return {};
}

}  // namespace detfuse
