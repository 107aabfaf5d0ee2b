#include "sim/ptx/body.h"

#include <algorithm>
#include <charconv>
#include <deque>

#include "sim/isa/isa.h"
#include "sim/ptx/statement.h"

namespace sim {
namespace {

SpecialValue FindSpecial(std::string_view name) {
#define SIM_SPECIAL(name, value) \
  {name, []([[maybe_unused]] const ThreadPlace& at) -> uint32_t { return value; }}
#define SIM_SPECIAL_XYZ(name, field)                                      \
  SIM_SPECIAL(name ".x", at.field.x), SIM_SPECIAL(name ".y", at.field.y), \
      SIM_SPECIAL(name ".z", at.field.z)
  static const std::map<std::string_view, SpecialValue> specials = {
      SIM_SPECIAL_XYZ("%tid", thread_id),
      SIM_SPECIAL_XYZ("%ntid", block),
      SIM_SPECIAL_XYZ("%ctaid", block_id),
      SIM_SPECIAL_XYZ("%nctaid", grid),
      SIM_SPECIAL("%laneid", at.index % kLanes),
      SIM_SPECIAL("%warpid", at.index / kLanes),
      SIM_SPECIAL("%lanemask_eq", 1U << at.index % kLanes),
      SIM_SPECIAL("%lanemask_lt", ~(~0U << at.index % kLanes)),
      SIM_SPECIAL("%lanemask_le", ~(~1U << at.index % kLanes)),
      SIM_SPECIAL("%lanemask_ge", ~0U << at.index % kLanes),
      SIM_SPECIAL("%lanemask_gt", ~1U << at.index % kLanes),
      SIM_SPECIAL("%dynamic_smem_size", at.dynamic_bytes),
      SIM_SPECIAL("%cluster_ctaid.x", 0),
      SIM_SPECIAL("%cluster_ctaid.y", 0),
      SIM_SPECIAL("%cluster_ctaid.z", 0),
      SIM_SPECIAL("%cluster_ctarank", 0),
      SIM_SPECIAL("%smid", 0),
      SIM_SPECIAL("%nsmid", 1),
      SIM_SPECIAL("WARP_SZ", kLanes)};
#undef SIM_SPECIAL_XYZ
#undef SIM_SPECIAL
  const auto found = specials.find(name);
  return found == specials.end() ? nullptr : found->second;
}

Operand RegisterOperand(Reg reg) {
  Operand operand;
  operand.kind = Operand::kRegister;
  operand.reg = reg;
  return operand;
}

Operand ConstantOperand(uint64_t value, Space space = Space::kGeneric, uint32_t bytes = 0) {
  Operand operand;
  operand.literal.bits = value;
  operand.space = space;
  operand.bytes = bytes;
  return operand;
}

class BodyParser {
 public:
  BodyParser(const ModuleScope& module, const FunctionText& entry, Kernel& kernel)
      : module_(module), kernel_(kernel), in_(*entry.body), carry_(NewRegister(kernel, 32)) {}

  void Parse(const FunctionText& entry) {
    constexpr uint32_t kMaxParameterBytes = 32764, kMaxStaticSharedBytes = 48 << 10;
    Scope formals;
    for (const Declaration& declared : entry.parameters) {
      const uint32_t offset = Place(kernel_.parameter_bytes, declared, kMaxParameterBytes);
      kernel_.parameters.push_back({offset, uint32_t(declared.bytes)});
      formals.names[declared.name] = ConstantOperand(kParameterWindow + offset);
    }
    ReadFunction(entry, std::move(formals));
    Instruction exit;
    exit.flow = Flow::kExit;
    kernel_.code.push_back(exit);
    WatchWgmmaRegisters(kernel_);
    kernel_.local_bytes = (kernel_.local_bytes + 15) / 16 * 16;
    if (kernel_.static_shared_bytes > kMaxStaticSharedBytes) {
      in_.Refuse(entry.name, " has ", kernel_.static_shared_bytes,
                 " bytes of static shared memory, and the limit is ", kMaxStaticSharedBytes);
    }
  }

 private:
  static constexpr std::string_view kReturn = "the end of the function";
  static constexpr size_t kMaxDepth = 256;

  struct RegisterRange {
    uint64_t count;
    int bits;
  };
  struct Scope {
    std::string_view function;  // Set on the scope of a function's parameters.
    std::map<std::string_view, Operand> names;
    std::map<std::string_view, RegisterRange> ranges;  // From `.reg .b32 %r<100>`.
    std::map<std::string_view, int> labels;
    std::vector<std::pair<int, std::string_view>> branches;  // Those with no target yet.
  };

  uint32_t Place(uint32_t& top, const Declaration& declared, uint32_t limit = 512 << 10) {
    const uint64_t offset = (top + declared.alignment - 1) & -declared.alignment;
    if (offset + declared.bytes > limit) in_.Refuse("no room for ", declared.name);
    top = offset + declared.bytes;
    return offset;
  }

  void ReadFunction(const FunctionText& function, Scope formals) {
    formals.function = function.name;
    scopes_.push_back(std::move(formals));
    const Cursor caller = std::exchange(in_, *function.body);
    ReadBraces();
    scopes_.back().labels[kReturn] = kernel_.code.size();
    CloseScope();
    in_ = caller;
  }

  void ReadBraces() {
    if (scopes_.size() > kMaxDepth) in_.Refuse("scopes nest too deeply");
    const uint32_t frame = local_top_;
    in_.Expect("{");
    scopes_.emplace_back();
    while (!in_.Accept("}")) {
      if (in_.Peek() == "{") {
        ReadBraces();
      } else if (in_.Peek().starts_with('.')) {
        ReadDirective();
      } else {
        ReadStatement();
      }
    }
    CloseScope();
    local_top_ = frame;
  }

  void CloseScope() {
    const Scope scope = std::move(scopes_.back());
    scopes_.pop_back();
    for (const auto& [pc, label] : scope.branches) {
      if (scope.labels.contains(label)) {
        kernel_.code[pc].target = scope.labels.at(label);
      } else if (scope.function.empty()) {
        scopes_.back().branches.emplace_back(pc, label);
      } else {
        Fail(kInvalidPtx, "PTX line ", kernel_.code[pc].line, ": unknown label ", label);
      }
    }
  }

  void ReadDirective() {
    if (in_.Peek() == ".loc") return in_.SkipLine();
    if (in_.Accept(".pragma")) return in_.SkipPast(";");
    if (in_.Accept(".reg")) return ReadRegisters();
    const std::string_view space = in_.Next();
    if (space != ".shared" && space != ".local" && space != ".param") {
      in_.Refuse("unsupported directive '", space, "'");
    }
    const Declaration declared = in_.ReadDeclaration();
    in_.Expect(";");
    Operand& operand = scopes_.back().names[declared.name];
    if (space == ".shared") {
      operand = SharedVariable(declared);
      return;
    }
    // A call's parameters live in local memory too, and go by their generic addresses.
    const uint32_t offset = Place(local_top_, declared);
    kernel_.local_bytes = std::max(kernel_.local_bytes, local_top_);
    operand = space == ".local" ? ConstantOperand(offset, Space::kLocal)
                                : ConstantOperand(kLocalWindow + offset, {}, declared.bytes);
  }

  void ReadRegisters() {
    const std::optional<Type> type = Type::Named(in_.Peek().substr(in_.done() ? 0 : 1));
    if (!type) in_.Refuse("unsupported register type ", in_.Peek());
    in_.Next();
    do {
      const std::string_view name = in_.Next();
      if (in_.Accept("<")) {
        scopes_.back().ranges[name] = {in_.ReadInteger(), type->total_bits()};
        in_.Expect(">");
      } else {
        scopes_.back().names[name] = RegisterOperand(NewRegister(kernel_, type->total_bits()));
      }
    } while (in_.Accept(","));
    in_.Expect(";");
  }

  Operand Special(SpecialValue value, bool of_block = false) {
    auto found = std::ranges::find(kernel_.specials, value, &Kernel::Special::value);
    if (found == kernel_.specials.end()) {
      found = kernel_.specials.insert(found, {NewRegister(kernel_, 64), value, of_block});
    }
    Operand operand = RegisterOperand(found->reg);
    operand.read_only = true;
    return operand;
  }

  /// Placed on first use, and once however often its function is inlined.
  Operand SharedVariable(const Declaration& declared) {
    if (declared.bytes == 0) {
      kernel_.dynamic_shared_alignment =
          std::max<uint32_t>(kernel_.dynamic_shared_alignment, declared.alignment);
      Operand operand = Special([](const ThreadPlace& at) { return at.dynamic_base; });
      operand.space = Space::kShared;
      return operand;
    }
    const auto [entry, added] = shared_offsets_.try_emplace(declared.name.data());
    if (added) entry->second = Place(kernel_.static_shared_bytes, declared);
    return ConstantOperand(kSharedBase + entry->second, Space::kShared);
  }

  Operand Lookup(std::string_view name) {
    const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
    uint64_t number = ~uint64_t{0};
    std::from_chars(name.begin() + stem.size(), name.end(), number);
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (const auto found = scope->names.find(name); found != scope->names.end()) {
        return found->second;
      }
      const auto range = scope->ranges.find(stem);
      if (range != scope->ranges.end() && number < range->second.count) {
        return scope->names[name] = RegisterOperand(NewRegister(kernel_, range->second.bits));
      }
      if (!scope->function.empty()) break;
    }
    if (module_.addresses.contains(name)) return ConstantOperand(module_.addresses.at(name));
    if (module_.shared.contains(name)) return SharedVariable(module_.shared.at(name));
    if (const SpecialValue special = FindSpecial(name)) {
      return Special(special, name.starts_with("%ctaid"));
    }
    if (name == "%clock" || name == "%clock64" || name == "%globaltimer") {
      const Reg now = NewRegister(kernel_, name == "%clock" ? 32 : 64);
      Emit(Unguarded(), ReadClock(now));
      return RegisterOperand(now);
    }
    if (module_.functions.contains(name)) in_.Refuse("function pointers are not supported");
    in_.Refuse("unknown name '", name, "'");
  }

  Operand ReadScalar() {
    Operand operand;
    if (in_.Accept("_")) {
      operand.kind = Operand::kSink;
    } else if (in_.AtLiteral()) {
      operand.literal = in_.ReadLiteral();
    } else {
      const bool negated = in_.Accept("!");
      operand = Lookup(in_.Next());
      operand.negated = negated;
      if (operand.kind == Operand::kLiteral && in_.Accept("+")) {
        operand.literal.bits += in_.ReadInteger();
      }
    }
    return operand;
  }

  std::vector<Operand> ReadList(std::string_view closer) {
    std::vector<Operand> items;
    if (in_.Accept(closer)) return items;
    do {
      items.push_back(ReadScalar());
    } while (in_.Accept(","));
    in_.Expect(closer);
    return items;
  }

  Operand ReadOperand() {
    Operand operand;
    if (in_.Accept("{")) {
      operand.kind = Operand::kVector;
      operand.items = ReadList("}");
    } else if (in_.Accept("[")) {
      operand = ReadScalar();
      operand.bracketed = true;
      while (in_.Accept("+") || in_.Peek() == "-") operand.offset += in_.ReadInteger();
      if (in_.Accept(",")) {
        in_.Expect("{");
        operand.items = ReadList("}");
      }
      in_.Expect("]");
    } else {
      operand = ReadScalar();
      if (!in_.Accept("|")) return operand;
      operand.items = {operand, ReadScalar()};
      operand.kind = Operand::kEither;
    }
    return operand;
  }

  Instruction Unguarded() const {
    Instruction instruction;
    instruction.line = in_.line();
    return instruction;
  }

  void Emit(Instruction instruction, Action action) {
    instruction.run = std::move(action);
    kernel_.code.push_back(std::move(instruction));
  }

  void EmitBranch(Instruction instruction, std::string_view label) {
    scopes_.back().branches.emplace_back(kernel_.code.size(), label);
    instruction.flow = Flow::kBranch;
    kernel_.code.push_back(std::move(instruction));
  }

  void EmitStatement(const Instruction& instruction, std::string opcode,
                     std::vector<Operand> operands) {
    Statement(kernel_, module_.arch, instruction.line, std::move(opcode), std::move(operands),
              carry_)
        .Decode(instruction);
  }

  void ReadStatement() {
    Instruction instruction = Unguarded();
    if (in_.Accept("@")) {
      const Operand guard = ReadScalar();
      if (guard.kind != Operand::kRegister || guard.reg.bits != 1) in_.Refuse("not a predicate");
      instruction.guard = guard.reg;
      instruction.guard_negated = guard.negated;
    }
    const std::string_view word = in_.Next();
    if (in_.Accept(":")) return ReadLabel(word);
    std::string opcode(word);
    while (in_.Peek().starts_with('.')) opcode += in_.Next();

    const std::string_view plain = word.ends_with(".uni") ? word.substr(0, word.size() - 4) : word;
    if (plain == "bra") {
      EmitBranch(instruction, in_.Next());
    } else if (plain == "exit" || (plain == "ret" && inlined_ == 0)) {
      instruction.flow = Flow::kExit;
      kernel_.code.push_back(instruction);
    } else if (plain == "ret") {
      EmitBranch(instruction, kReturn);
    } else if (plain == "call" || plain == "brx.idx") {
      ReadCompound(instruction, plain == "call");
    } else {
      std::vector<Operand> operands;
      if (in_.Peek() != ";") {
        do {
          operands.push_back(ReadOperand());
        } while (in_.Accept(","));
      }
      EmitStatement(instruction, std::move(opcode), std::move(operands));
    }
    in_.Expect(";");
  }

  void ReadLabel(std::string_view label) {
    if (in_.Peek() == ".callprototype") in_.Refuse("function pointers are not supported");
    if (!in_.Accept(".branchtargets")) {
      scopes_.back().labels[label] = kernel_.code.size();
      return;
    }
    std::vector<std::string_view>& targets = jump_tables_[label] = {};
    do {
      targets.push_back(in_.Next());
    } while (in_.Accept(","));
    in_.Expect(";");
  }

  /// A statement that becomes several instructions: its guard becomes a branch around them.
  void ReadCompound(Instruction skip, bool call) {
    const size_t first = kernel_.code.size();
    if (skip.guard) {
      skip.flow = Flow::kBranch;
      skip.guard_negated = !skip.guard_negated;
      kernel_.code.push_back(skip);
    }
    call ? ReadCall() : ReadIndexedBranch();
    if (skip.guard) kernel_.code[first].target = kernel_.code.size();
  }

  void ReadIndexedBranch() {
    const Operand index = ReadScalar();
    in_.Expect(",");
    if (!jump_tables_.contains(in_.Peek())) in_.Refuse("unknown table ", in_.Peek());
    Instruction branch = Unguarded();
    branch.guard = NewRegister(kernel_, 1);
    uint64_t position = 0;
    for (const std::string_view label : jump_tables_.at(in_.Next())) {
      EmitStatement(Unguarded(), "setp.eq.u32",
                    {RegisterOperand(*branch.guard), index, ConstantOperand(position++)});
      EmitBranch(branch, label);
    }
    EmitStatement(Unguarded(), "trap", {});
  }

  void ReadCall() {
    std::vector<Operand> results, arguments;
    if (in_.Accept("(")) {
      results = ReadList(")");
      in_.Expect(",");
    }
    const auto found = module_.functions.find(in_.Peek());
    if (found == module_.functions.end()) in_.Refuse("cannot call '", in_.Peek(), "'");
    const FunctionText& callee = found->second;
    in_.Next();
    if (in_.Accept(",")) {
      in_.Expect("(");
      arguments = ReadList(")");
    }

    // The callee's parameters are the caller's own .param variables under other names.
    Scope formals;
    std::vector<uint64_t> addresses;
    const auto bind = [&](const std::vector<Declaration>& names, std::vector<Operand>& actuals) {
      if (names.size() != actuals.size()) in_.Refuse("wrong number of arguments for ", callee.name);
      for (size_t i = 0; i < names.size(); ++i) {
        if (actuals[i].bytes == 0) in_.Refuse("arguments must be .param variables");
        formals.names[names[i].name] = actuals[i];
        addresses.push_back(actuals[i].literal.bits);
      }
    };
    bind(callee.parameters, arguments);
    bind(callee.results, results);

    if (!callee.body) {
      Action action = SystemCall(callee.name, addresses);
      if (!action) in_.Refuse("undefined function ", callee.name);
      return Emit(Unguarded(), std::move(action));
    }
    if (std::ranges::count(scopes_, callee.name, &Scope::function) != 0) {
      in_.Refuse("recursion is not supported: ", callee.name);
    }
    ++inlined_;
    ReadFunction(callee, std::move(formals));
    --inlined_;
  }

  const ModuleScope& module_;
  Kernel& kernel_;
  Cursor in_;
  Reg carry_;
  std::deque<Scope> scopes_;
  std::map<const char*, uint32_t> shared_offsets_;  // By the place of the declaration in the text.
  std::map<std::string_view, std::vector<std::string_view>> jump_tables_;
  uint32_t local_top_ = 0;
  int inlined_ = 0;
};

}  // namespace

void DecodeBody(const ModuleScope& module, const FunctionText& entry, Kernel& kernel) {
  BodyParser(module, entry, kernel).Parse(entry);
}

}  // namespace sim
