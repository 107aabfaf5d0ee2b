// Writes one function of LLVM IR, as text. Arithmetic on values appends instructions, so an emitter
// reads like the kernel that it makes.
#pragma once

#include <concepts>
#include <functional>
#include <optional>
#include <set>
#include <vector>

#include "base/status.h"

namespace detfuse::cpu {

class Function;

/// A scalar, a vector or a pointer. A C++ number takes the type of what it meets, and a scalar is
/// spread over the lanes of a vector. Integers that are known are folded.
struct Value {
  Function* function = nullptr;  // Null for a C++ number.
  std::string scalar;            // As LLVM prints it: `i1`, `i64`, `float`, `ptr`.
  int lanes = 0;                 // 0 for a scalar.
  std::string name;              // Empty for a constant.
  std::optional<int64_t> known;  // An integer constant.
  double number = 0;             // A float constant.
  std::string element;           // What a pointer points to.

  Value() = default;
  template <std::integral T>
  Value(T value) : scalar(std::same_as<T, bool> ? "i1" : "i64"), known(value) {}
  template <std::floating_point T>
  Value(T value) : scalar("float"), number(value) {}

  bool is(int64_t value) const { return known == value; }
  bool is_float() const { return scalar == "float" || scalar == "double"; }
};
using Values = std::vector<Value>;

/// Integers are signed, and wrap. A pointer plus an integer steps over elements.
Value operator+(const Value& a, const Value& b);
Value operator-(const Value& a, const Value& b);
Value operator*(const Value& a, const Value& b);
Value operator/(const Value& a, const Value& b);
Value operator%(const Value& a, const Value& b);
Value operator&(const Value& a, const Value& b);
Value operator|(const Value& a, const Value& b);
Value operator<<(const Value& a, const Value& b);
Value operator>>(const Value& a, const Value& b);
/// All but `!=` are false for NaN.
Value operator<(const Value& a, const Value& b);
Value operator<=(const Value& a, const Value& b);
Value operator==(const Value& a, const Value& b);
Value operator!=(const Value& a, const Value& b);
inline Value operator>(const Value& a, const Value& b) { return b < a; }
inline Value operator>=(const Value& a, const Value& b) { return b <= a; }

Value Select(const Value& condition, const Value& then, const Value& otherwise);
/// NaN if either is.
Value Min(const Value& a, const Value& b);
Value Max(const Value& a, const Value& b);
/// `a * b + c`, in one rounding where the CPU can.
Value MulAdd(const Value& a, const Value& b, const Value& c);
/// `llvm.NAME` of one float.
Value Intrinsic(std::string_view name, const Value& x);
/// Joins the lanes by `fadd`, in an order of LLVM's, or by an instruction on integers, such as
/// `or`.
Value Reduce(std::string_view instruction, const Value& x);
/// `conversion` is the instruction: `sitofp`, `bitcast`.
Value Cast(std::string_view conversion, const Value& x, std::string_view scalar);
/// Lane i of `lanes` is lane `source(i)` of `a` and `b` laid end to end.
Value Shuffle(const Value& a, const Value& b, int lanes, const std::function<int(int)>& source);

/// `lanes` neighbours, one scalar if that is 0, or what each of a vector of pointers points to.
/// Lanes that `mask` leaves out are 0, and their memory is not touched.
Value Load(const Value& pointer, int lanes = 0, const Value& mask = true);
void Store(const Value& pointer, const Value& value, const Value& mask = true);
/// Into the second-level cache. Any address will do.
void Prefetch(const Value& pointer);

/// A value that changes in loops and branches.
class Variable {
 public:
  explicit Variable(const Value& initial);  // Not a C++ number.
  Value operator*() const { return Load(slot_, lanes_); }
  void Set(const Value& value) const;

 private:
  Value slot_;
  int lanes_;
};

/// Each starts as `initial`.
std::vector<Variable> Variables(int count, const Value& initial);

class Function {
 public:
  /// `cheap_masks` says that a masked load or store costs no more than a plain one.
  explicit Function(bool cheap_masks) : cheap_masks_(cheap_masks) {}
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;

  /// `value`, as one of this function's and with this type. Only a C++ number changes its scalar.
  Value Typed(Value value, std::string_view scalar, int lanes = 0);
  /// 0, 1, 2 and so on.
  Value Iota(std::string_view scalar, int lanes);
  /// Elements on the stack.
  Value Array(std::string_view element, int64_t count);
  /// A pointer to a vector of zeros, of any type.
  Value Zeros(std::string_view element);

  void For(const Value& begin, const Value& end, int64_t step,
           const std::function<void(const Value&)>& body);
  void For(const Value& count, const std::function<void(const Value&)>& body) {
    For(0, count, 1, body);
  }
  void If(const Value& condition, const std::function<void()>& then,
          const std::function<void()>& otherwise = {});

  /// Appends an instruction that gives a value of this type, or that gives none.
  Value Define(std::string_view scalar, int lanes, std::string_view instruction);
  void Append(std::string_view instruction) { body_ += Cat("  ", instruction, "\n"); }
  /// Declares an intrinsic and calls it. Its result has this type, which may be `void`.
  Value Call(std::string_view scalar, int lanes, std::string_view callee, const Values& arguments,
             std::string_view flags = "");
  bool cheap_masks() const { return cheap_masks_; }

 protected:
  Value Named(std::string name, std::string_view scalar, std::string_view element = "");
  /// What `define` appends goes to the start of the function, so that it may be used anywhere.
  Value AtEntry(const std::function<Value()>& define);
  /// The whole module. `header` is the function's name, parameters and attributes.
  std::string Text(std::string_view header) const;

 private:
  std::string NewLabel() { return Cat("b", count_++); }
  void Start(const std::string& label) { body_ += label + ":\n"; }

  bool cheap_masks_;
  int count_ = 0;
  std::string entry_, body_;
  std::set<std::string> declarations_;
};

}  // namespace detfuse::cpu
