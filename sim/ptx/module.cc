#include "sim/ptx/module.h"

#include <algorithm>
#include <charconv>

#include "sim/ptx/body.h"

namespace sim {

class ModuleParser {
 public:
  ModuleParser(const std::vector<Token>& tokens, GlobalMemory& memory, Module& module)
      : in_(tokens), memory_(memory), module_(module) {}

  void Parse(int device_arch) {
    if (!in_.Accept(".version")) Fail(kInvalidImage, "the image is not PTX: it has no .version");
    in_.Next();
    ReadTarget(device_arch);
    while (!in_.done()) ReadDirective();
    for (auto& [text, kernel] : entries_) {
      DecodeBody(scope_, text, kernel);
      module_.kernels_[std::string(text.name)] = std::make_shared<Kernel>(std::move(kernel));
    }
  }

 private:
  void ReadTarget(int device_arch) {
    in_.Expect(".target");
    const std::string_view target = in_.Peek();
    if (target.starts_with("sm_")) std::from_chars(target.begin() + 3, target.end(), scope_.arch);
    if (scope_.arch <= 0) in_.Refuse("unknown target ", target);
    hopper_ = target == "sm_90a";
    // sm_90a is for that architecture alone, and sm_100f for its family.
    if (scope_.arch > device_arch || (target.ends_with('a') && scope_.arch != device_arch) ||
        (target.ends_with('f') && scope_.arch / 10 != device_arch / 10)) {
      in_.Refuse("PTX for ", target, " cannot run on an sm_", device_arch, " device");
    }
    do {
      in_.Next();
    } while (in_.Accept(","));
    in_.Expect(".address_size");
    in_.Expect("64");
  }

  void ReadDirective() {
    if (in_.Accept(".visible") || in_.Accept(".weak") || in_.Accept(".extern") ||
        in_.Accept(".common")) {
      return;
    }
    if (in_.Peek() == ".file") {
      in_.SkipLine();
    } else if (in_.Accept(".section")) {
      in_.Next();
      in_.SkipBraces();
    } else if (in_.Accept(".pragma")) {
      in_.SkipPast(";");
    } else if (in_.Accept(".global") || in_.Accept(".const")) {
      ReadVariable();
    } else if (in_.Accept(".shared")) {
      const Declaration declared = in_.ReadDeclaration();
      scope_.shared[declared.name] = declared;
      in_.Expect(";");
    } else if (in_.Peek() == ".entry" || in_.Peek() == ".func") {
      ReadFunction(in_.Next() == ".entry");
    } else {
      in_.Refuse("unsupported directive '", in_.Peek(), "'");
    }
  }

  /// A number, `name`, `generic(name)+8`, or one byte of such an address: `0xff00(name)`.
  uint64_t ReadInitializer(Type type, bool in_mask = false) {
    if (in_.AtLiteral()) {
      const uint64_t value = in_.ReadLiteral().As(type);
      if (in_mask || value == 0 || !in_.Accept("(")) return value;
      const uint64_t whole = ReadInitializer(kB64, true);
      in_.Expect(")");
      return (whole & value) >> std::countr_zero(value);
    }
    const bool wrapped = in_.Accept("generic") && in_.Accept("(");
    const auto found = scope_.addresses.find(in_.Peek());
    if (found == scope_.addresses.end()) in_.Refuse("cannot take the address of ", in_.Peek());
    in_.Next();
    if (wrapped) in_.Expect(")");
    return found->second + (in_.Accept("+") ? in_.ReadInteger() : 0);
  }

  void ReadVariable() {
    const Declaration declared = in_.ReadDeclaration();
    const size_t element = declared.type.total_bits() / 8;
    std::vector<std::byte> initial;
    if (in_.Accept("=")) {
      while (in_.Peek() != ";") {
        if (in_.Accept("{") || in_.Accept("}") || in_.Accept(",")) continue;
        const uint64_t value = ReadInitializer(declared.type);
        for (size_t i = 0; i < element; ++i) initial.push_back(std::byte(value >> 8 * i));
      }
    }
    if (declared.bytes != 0 && initial.size() > declared.bytes) in_.Refuse("too many initializers");
    in_.Expect(";");
    initial.resize(std::max<size_t>({declared.bytes, initial.size(), 1}));

    const Allocation& allocation = memory_.Allocate(initial.size());
    CopyInverted(allocation.data, initial.data(), initial.size());
    scope_.addresses[declared.name] = allocation.address;
    module_.variables_[std::string(declared.name)] = std::shared_ptr<const Allocation>(
        &allocation, [&memory = memory_](const Allocation* a) { memory.Free(a->address); });
  }

  std::vector<Declaration> ReadParameters() {
    std::vector<Declaration> parameters;
    if (!in_.Accept("(") || in_.Accept(")")) return parameters;
    do {
      in_.Expect(".param");
      parameters.push_back(in_.ReadDeclaration());
    } while (in_.Accept(","));
    in_.Expect(")");
    return parameters;
  }

  Dim3 ReadDim3() {
    Dim3 size;
    size.x = in_.ReadInteger();
    if (in_.Accept(",")) size.y = in_.ReadInteger();
    if (in_.Accept(",")) size.z = in_.ReadInteger();
    return size;
  }

  void ReadFunction(bool entry) {
    FunctionText text;
    Kernel kernel;
    kernel.hopper = hopper_;
    text.results = ReadParameters();
    kernel.name = text.name = in_.Next();
    text.parameters = ReadParameters();
    while (in_.Peek() != "{") {
      if (in_.Accept(";")) {
        scope_.functions.try_emplace(text.name, text);
        return;
      }
      if (in_.Accept(".maxntid")) {
        kernel.max_threads = std::min(kernel.max_threads, ReadDim3().volume());
      } else if (in_.Accept(".reqntid")) {
        kernel.required_block = ReadDim3();
      } else if (in_.Accept(".minnctapersm") || in_.Accept(".maxnreg")) {
        in_.ReadInteger();
      } else if (in_.Accept(".pragma")) {
        in_.SkipPast(";");
      } else if (!in_.Accept(".noreturn")) {
        in_.Refuse("unsupported directive '", in_.Peek(), "'");
      }
    }
    text.body = in_;
    in_.SkipBraces();
    if (entry) {
      entries_.emplace_back(text, std::move(kernel));
    } else {
      scope_.functions[text.name] = text;
    }
  }

  Cursor in_;
  GlobalMemory& memory_;
  Module& module_;
  ModuleScope scope_;
  bool hopper_ = false;
  std::vector<std::pair<FunctionText, Kernel>> entries_;
};

Module::Module(std::string_view ptx, int device_arch, GlobalMemory& memory) {
  const std::vector<Token> tokens = Tokenize(ptx);
  ModuleParser(tokens, memory, *this).Parse(device_arch);
}

bool Module::Owns(uint64_t address) const {
  return std::ranges::any_of(variables_,
                             [&](const auto& v) { return v.second->address == address; });
}

std::shared_ptr<const Kernel> Module::FindKernel(const std::string& name) const {
  if (!kernels_.contains(name)) Fail(kNotFound, "the module has no kernel named ", name);
  return kernels_.at(name);
}

const Allocation& Module::FindVariable(const std::string& name) const {
  if (!variables_.contains(name)) Fail(kNotFound, "the module has no variable named ", name);
  return *variables_.at(name);
}

}  // namespace sim
