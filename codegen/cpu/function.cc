#include "codegen/cpu/function.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <ranges>

#include "base/lists.h"

namespace detfuse::cpu {
namespace {

// Parts of an instruction, which `Line` prints.
struct TypeOf {
  TypeOf(std::string_view scalar, int lanes) : scalar(scalar), lanes(lanes) {}
  explicit TypeOf(const Value& value) : TypeOf(value.scalar, value.lanes) {}
  std::string_view scalar;
  int lanes;
};
struct Name {
  const Value& value;
};
struct Operand {
  const Value& value;
};

// `Cat` with no allocation for a short text. Printing kernels is half of a start from the cache.
class Line {
 public:
  template <class... Parts>
  explicit Line(const Parts&... parts) {
    Add(parts...);
  }
  Line(const Line&) = delete;
  Line& operator=(const Line&) = delete;

  void Add(const auto&... parts) { (Put(parts), ...); }
  // NOLINTNEXTLINE(google-explicit-constructor)
  operator std::string_view() const { return {start_, end_}; }

 private:
  char* Room(size_t size) {
    if (size > static_cast<size_t>(limit_ - end_)) Grow(size);
    return end_;
  }
  void Grow(size_t more) {
    const size_t size = end_ - start_;
    spilled_ = std::string(start_, size).append(size + more, ' ');
    start_ = spilled_.data();
    end_ = start_ + size;
    limit_ = start_ + spilled_.size();
  }
  [[gnu::always_inline]] void Put(std::string_view text) {
    end_ = std::copy(text.begin(), text.end(), Room(text.size()));
  }
  void Put(int64_t number) {
    char* digits = Room(20);
    end_ = std::to_chars(digits, digits + 20, number).ptr;
  }
  void Put(TypeOf type) {
    type.lanes == 0 ? Put(type.scalar) : Add("<", type.lanes, " x ", type.scalar, ">");
  }
  void Put(Operand operand) { Add(TypeOf(operand.value), " ", Name(operand.value)); }
  // Floats are written as bit patterns, which LLVM takes as those of a double.
  void Put(Name name) {
    const Value& value = name.value;
    if (!value.name.empty()) return Put(value.name);
    if (value.lanes > 0) Add("splat (", value.scalar, " ");
    if (value.known) {
      Put(*value.known);
    } else {
      const auto bits = std::bit_cast<uint64_t>(
          value.scalar == "float" ? static_cast<float>(value.number) : value.number);
      Put("0x");
      for (int shift = 60; shift >= 0; shift -= 4)
        Put(std::string_view("0123456789ABCDEF").substr(bits >> shift & 15, 1));
    }
    if (value.lanes > 0) Put(")");
  }

  char own_[200];
  std::string spilled_;
  char *start_ = own_, *end_ = own_, *limit_ = std::end(own_);
};

// As in the name of an intrinsic: `v16f32`.
std::string Suffix(const Value& value) {
  const std::string& scalar = value.scalar;
  return Cat(value.lanes == 0 ? "" : Cat("v", value.lanes), scalar == "float"    ? "f32"
                                                            : scalar == "double" ? "f64"
                                                            : scalar == "ptr"    ? "p0"
                                                                                 : scalar);
}

std::string Literal(std::string_view scalar, int lanes, const std::function<int(int)>& lane) {
  Line text("<");
  for (int i = 0; i < lanes; ++i) text.Add(i == 0 ? "" : ", ", scalar, " ", lane(i));
  return Cat(text, ">");
}

// Gives the values one type, and returns their function.
Function& Unify(std::initializer_list<Value*> values, int lanes = 0) {
  const Value& typed = **std::ranges::find_if(values, &Value::function);
  for (const Value* value : values) lanes = std::max(lanes, value->lanes);
  for (Value* value : values) {
    if (!value->function || value->lanes != lanes)
      *value = typed.function->Typed(*value, typed.scalar, lanes);
  }
  return *typed.function;
}

// `fold` computes it for integers that are known.
template <class Fold>
Value Binary(std::string_view on_integers, std::string_view on_floats, const Value& a,
             const Value& b, const Fold& fold) {
  if (a.known && b.known) {
    Value folded = fold(*a.known, *b.known);
    folded.function = a.function ? a.function : b.function;
    if (folded.scalar != "i1") folded.scalar = a.function ? a.scalar : b.scalar;
    return folded;
  }
  if (!a.function || !b.function || a.lanes != b.lanes) {
    Value x = a, y = b;
    Unify({&x, &y});
    return Binary(on_integers, on_floats, x, y, fold);
  }
  return a.function->Define(
      on_integers.starts_with("icmp") ? "i1" : a.scalar, a.lanes,
      Line(a.is_float() ? on_floats : on_integers, " ", Operand(a), ", ", Name(b)));
}

int SizeOf(std::string_view scalar) {
  return scalar == "i8" ? 1 : scalar == "i16" ? 2 : scalar == "i32" || scalar == "float" ? 4 : 8;
}
Value Alignment(const Value& pointer) {
  return pointer.function->Typed(SizeOf(pointer.element), "i32");
}

// Without cheap masks, a whole vector takes the plain way. No CPU gathers or scatters
// bytes, so for those a mask is a branch for each lane.
void UnlessWhole(const Value& pointer, const Value& mask, const std::function<void()>& masked,
                 const std::function<void()>& plain) {
  Function& function = *pointer.function;
  if (pointer.lanes > 0 ? mask.is(1) || SizeOf(pointer.element) > 1 : function.cheap_masks())
    return masked();
  const std::string bits = Cat("i", mask.lanes);
  function.If(function.Define(bits, 0, Line("bitcast ", Operand(mask), " to ", bits)) == -1, plain,
              masked);
}

}  // namespace

Value operator+(const Value& a, const Value& b) {
  // A pointer plus a vector of zeros is a gather's: one pointer would mean consecutive elements.
  if (b.is(0) && !a.is_float() && (a.scalar != "ptr" || b.lanes == 0)) return a;
  if (a.is(0) && !b.is_float()) return b;
  if (a.scalar != "ptr") return Binary("add", "fadd", a, b, std::plus<uint64_t>());
  Value moved = a.function->Define(
      "ptr", b.lanes, Line("getelementptr ", a.element, ", ", Operand(a), ", ", Operand(b)));
  moved.element = a.element;
  return moved;
}
Value operator-(const Value& a, const Value& b) {
  return b.is(0) ? a : Binary("sub", "fsub", a, b, std::minus<uint64_t>());
}
Value operator*(const Value& a, const Value& b) {
  if (b.is(1) || (a.is(0) && !b.is_float())) return a;
  if (a.is(1) || (b.is(0) && !a.is_float())) return b;
  return Binary("mul", "fmul", a, b, std::multiplies<uint64_t>());
}
// A divisor that is known to be 0 is in a branch that is never taken.
Value operator/(const Value& a, const Value& b) {
  return b.is(1) ? a : Binary("sdiv", "fdiv", a, b, [](int64_t x, int64_t y) {
    return y == 0 ? 0 : x / y;
  });
}
Value operator%(const Value& a, const Value& b) {
  return b.is(1) ? 0 : Binary("srem", "frem", a, b, [](int64_t x, int64_t y) {
    return y == 0 ? 0 : x % y;
  });
}
Value operator&(const Value& a, const Value& b) {
  if (a.scalar == "i1" && (a.known || b.known)) return a.is(1) || b.is(0) ? b : a;
  return Binary("and", "", a, b, std::bit_and<>());
}
Value operator|(const Value& a, const Value& b) { return Binary("or", "", a, b, std::bit_or<>()); }
Value operator<<(const Value& a, const Value& b) {
  return Binary("shl", "", a, b, [](int64_t x, int64_t y) { return x << y; });
}
Value operator>>(const Value& a, const Value& b) {
  return Binary("ashr", "", a, b, [](int64_t x, int64_t y) { return x >> y; });
}
Value operator<(const Value& a, const Value& b) {
  return Binary("icmp slt", "fcmp olt", a, b, std::less<>());
}
Value operator<=(const Value& a, const Value& b) {
  return Binary("icmp sle", "fcmp ole", a, b, std::less_equal<>());
}
Value operator==(const Value& a, const Value& b) {
  return Binary("icmp eq", "fcmp oeq", a, b, std::equal_to<>());
}
Value operator!=(const Value& a, const Value& b) {
  return Binary("icmp ne", "fcmp une", a, b, std::not_equal_to<>());
}

Value Select(const Value& condition, const Value& then, const Value& otherwise) {
  Value a = then, b = otherwise;
  if (condition.function && !a.function && !b.function) a = condition.function->Typed(a, a.scalar);
  if (condition.known) {
    if (a.function || b.function) Unify({&a, &b});
    return condition.is(0) ? b : a;
  }
  Function& function = Unify({&a, &b}, condition.lanes);
  Value chosen = function.Define(
      a.scalar, a.lanes, Line("select ", Operand(condition), ", ", Operand(a), ", ", Operand(b)));
  chosen.element = a.element;
  return chosen;
}

// Against a constant that is neither NaN nor a zero with its two signs, each is one instruction.
Value Min(const Value& a, const Value& b) {
  if (b.name.empty() && std::abs(b.number) > 0) return Select(b < a, b, a);
  return Select(b.is_float() && b.function ? (b <= a) | (b != b) : b <= a, b, a);
}
Value Max(const Value& a, const Value& b) {
  if (b.name.empty() && std::abs(b.number) > 0) return Select(a < b, b, a);
  return Select(b.is_float() && b.function ? (a <= b) | (b != b) : a <= b, b, a);
}

Value MulAdd(const Value& a, const Value& b, const Value& c) {
  Values x = {a, b, c};
  Function& function = Unify({&x[0], &x[1], &x[2]});
  return function.Call(x[0].scalar, x[0].lanes, Line("fmuladd.", Suffix(x[0])), x);
}

Value Intrinsic(std::string_view name, const Value& x) {
  return x.function->Call(x.scalar, x.lanes, Cat(name, ".", Suffix(x)), {x});
}

Value Reduce(std::string_view instruction, const Value& x) {
  const std::string callee = Cat("vector.reduce.", instruction, ".", Suffix(x));
  if (!x.is_float()) return x.function->Call(x.scalar, 0, callee, {x});
  return x.function->Call(x.scalar, 0, callee, {x.function->Typed(-0.0, x.scalar), x}, "reassoc ");
}

Value Cast(std::string_view conversion, const Value& x, std::string_view scalar) {
  if (x.scalar == scalar) return x;
  return x.function->Define(scalar, x.lanes,
                            Line(conversion, " ", Operand(x), " to ", TypeOf(scalar, x.lanes)));
}

Value Shuffle(const Value& a, const Value& b, int lanes, const std::function<int(int)>& source) {
  Value x = a, y = b;
  Function& function = Unify({&x, &y});
  return function.Define(x.scalar, lanes,
                         Line("shufflevector ", Operand(x), ", ", Operand(y), ", ",
                              TypeOf("i32", lanes), " ", Literal("i32", lanes, source)));
}

Value Load(const Value& pointer, int lanes, const Value& mask) {
  Function& function = *pointer.function;
  if (mask.is(1) && pointer.lanes == 0) {
    return function.Define(pointer.element, lanes,
                           Line("load ", TypeOf(pointer.element, lanes), ", ", Operand(pointer),
                                ", align ", SizeOf(pointer.element)));
  }
  const Value zero = function.Typed(0, pointer.element, std::max(lanes, pointer.lanes));
  const Value wanted = function.Typed(mask, "i1", zero.lanes);
  const std::string callee =
      Cat("masked.", pointer.lanes ? "gather." : "load.", Suffix(zero), ".", Suffix(pointer));
  const Variable result(zero);
  const auto masked = [&] {
    result.Set(function.Call(zero.scalar, zero.lanes, callee,
                             {pointer, Alignment(pointer), wanted, zero}));
  };
  UnlessWhole(pointer, wanted, masked, [&] { result.Set(Load(pointer, lanes)); });
  return *result;
}

void Store(const Value& pointer, const Value& value, const Value& mask) {
  Function& function = *pointer.function;
  const int lanes = std::max({value.lanes, pointer.lanes, mask.lanes});
  if (!value.function || value.lanes != lanes)
    return Store(pointer, function.Typed(value, pointer.element, lanes), mask);
  if (mask.is(1) && pointer.lanes == 0) {
    return function.Append(Line("store ", Operand(value), ", ", Operand(pointer), ", align ",
                                SizeOf(pointer.element)));
  }
  const Value wanted = function.Typed(mask, "i1", value.lanes);
  const std::string callee =
      Cat("masked.", pointer.lanes ? "scatter." : "store.", Suffix(value), ".", Suffix(pointer));
  const auto masked = [&] {
    function.Call("void", 0, callee, {value, pointer, Alignment(pointer), wanted});
  };
  UnlessWhole(pointer, wanted, masked, [&] { Store(pointer, value); });
}

void Prefetch(const Value& pointer) {
  Function& function = *pointer.function;
  const auto setting = [&](int value) { return function.Typed(value, "i32"); };
  function.Call("void", 0, "prefetch.p0", {pointer, setting(0), setting(2), setting(1)});
}

Variable::Variable(const Value& initial)
    : slot_(initial.function->Array(Line(TypeOf(initial)), 1)), lanes_(initial.lanes) {
  slot_.element = initial.scalar;
  Set(initial);
}

void Variable::Set(const Value& value) const {
  Store(slot_, slot_.function->Typed(value, slot_.element, lanes_));
}

std::vector<Variable> Variables(int count, const Value& initial) {
  return ListOf(std::views::iota(0, count), [&](int) { return Variable(initial); });
}

Value Function::Typed(Value value, std::string_view scalar, int lanes) {
  if (value.function == nullptr) {
    value.function = this;
    value.scalar = scalar;
    if (value.is_float() && value.known) value.number = *std::exchange(value.known, std::nullopt);
  }
  if (value.lanes == lanes || lanes == 0) return value;
  if (value.name.empty()) {
    value.lanes = lanes;
    return value;
  }
  const Value one = Define(
      value.scalar, 1,
      Line("insertelement ", TypeOf(value.scalar, 1), " poison, ", Operand(value), ", i32 0"));
  return Shuffle(one, one, lanes, [](int) { return 0; });
}

Value Function::Iota(std::string_view scalar, int lanes) {
  Value iota = Named(Literal(scalar, lanes, std::identity()), scalar);
  iota.lanes = lanes;
  return iota;
}

Value Function::Array(std::string_view element, int64_t count) {
  const Value array = AtEntry(
      [&] { return Define("ptr", 0, Cat("alloca [", count, " x ", element, "], align 64")); });
  return Named(array.name, "ptr", element);
}

Value Function::Zeros(std::string_view element) {
  declarations_.insert("@zeros = private constant [64 x i64] zeroinitializer, align 64");
  return Named("@zeros", "ptr", element);
}

void Function::For(const Value& begin, const Value& end, int64_t step,
                   const std::function<void(const Value&)>& body) {
  if (begin.known && end.known && *end.known - *begin.known <= step) {
    if (*begin.known < *end.known) body(begin);
    return;
  }
  const Variable counter(Typed(begin, "i64"));
  If(begin < end, [&] {
    const std::string top = NewLabel(), after = NewLabel();
    Append("br label %" + top);
    Start(top);
    const Value i = *counter;
    body(i);
    const Value next = Define("i64", 0, Line("add nsw ", Operand(i), ", ", step));
    counter.Set(next);
    Append(Line("br ", Operand(next < end), ", label %", top, ", label %", after));
    Start(after);
  });
}

void Function::If(const Value& condition, const std::function<void()>& then,
                  const std::function<void()>& otherwise) {
  if (condition.known) {
    if (const auto& taken = condition.is(0) ? otherwise : then) taken();
    return;
  }
  const std::string first = NewLabel(), second = NewLabel(), after = NewLabel();
  Append(
      Line("br ", Operand(condition), ", label %", first, ", label %", otherwise ? second : after));
  for (const auto& [label, branch] : {std::pair(first, &then), std::pair(second, &otherwise)}) {
    if (!*branch) continue;
    Start(label);
    (*branch)();
    Append("br label %" + after);
  }
  Start(after);
}

Value Function::Define(std::string_view scalar, int lanes, std::string_view instruction) {
  Value value = Named(std::string(Line("%v", count_++)), scalar);
  value.lanes = lanes;
  body_ += Line("  ", value.name, " = ", instruction, "\n");
  return value;
}

Value Function::Call(std::string_view scalar, int lanes, std::string_view callee,
                     const Values& arguments, std::string_view flags) {
  const auto list = [&](Line& line, const auto& part) {
    for (const Value& it : arguments) line.Add(&it == arguments.data() ? "" : ", ", part(it));
    line.Add(")");
  };
  const Line head(TypeOf(scalar, lanes), " @llvm.", callee, "(");
  Line declaration("declare ", head), call("call ", flags, head);
  list(declaration, [](const Value& it) { return TypeOf(it); });
  list(call, [](const Value& it) { return Operand(it); });
  declarations_.insert(std::string(declaration));
  if (scalar != "void") return Define(scalar, lanes, call);
  Append(call);
  return {};
}

Value Function::Named(std::string name, std::string_view scalar, std::string_view element) {
  Value value;
  value.function = this;
  value.name = std::move(name);
  value.scalar = scalar;
  value.element = element;
  return value;
}

Value Function::AtEntry(const std::function<Value()>& define) {
  std::swap(entry_, body_);
  Value value = define();
  std::swap(entry_, body_);
  return value;
}

std::string Function::Text(std::string_view header) const {
  return Cat("define void ", header, " {\n", entry_, body_, "  ret void\n}\n\n",
             Join(declarations_, "\n"), "\n");
}

}  // namespace detfuse::cpu
