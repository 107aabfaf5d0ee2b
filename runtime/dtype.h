// Element types, and the 16-bit float encodings.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <string_view>
#include <type_traits>

#include "base/names.h"
#include "runtime/dtype_enum.h"

namespace detfuse {

inline constexpr Named<DType> kDTypes[] = {
    {DType::kF32, "f32"}, {DType::kF16, "f16"}, {DType::kBF16, "bf16"}, {DType::kI32, "i32"},
    {DType::kI64, "i64"}, {DType::kI8, "i8"},   {DType::kU8, "u8"},     {DType::kBool, "bool"}};

inline std::string_view ToString(DType type) { return NameIn(kDTypes, type); }
inline bool IsFloat(DType type) { return type <= DType::kBF16; }

/// IEEE binary16. Conversion from float rounds to nearest, ties to even.
struct Half {
  uint16_t bits;

  Half() = default;
  explicit Half(float value) {
    const uint32_t word = std::bit_cast<uint32_t>(value);
    const uint32_t size = word & 0x7fffffff;
    if (size >= 0x47800000) {  // 65536 or more, or NaN.
      bits = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    } else if (size < 0x38800000) {  // Subnormal: adding 0.5 leaves units of 2^-24, rounded.
      bits = std::bit_cast<uint32_t>(std::bit_cast<float>(size) + 0.5f) & 0x7ff;
    } else {
      bits = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    }
    bits |= word >> 16 & 0x8000;
  }
  explicit operator float() const {
    const uint32_t size = bits & 0x7fff;
    const float value = size < 0x400     ? static_cast<float>(size) * 0x1p-24f
                        : size >= 0x7c00 ? std::bit_cast<float>(size << 13 | 0x7f800000)
                                         : std::bit_cast<float>((size << 13) + (112u << 23));
    return (bits & 0x8000) != 0 ? -value : value;
  }
};

/// The upper half of a float. Conversion from float rounds to nearest, ties to even.
struct BFloat {
  uint16_t bits;

  BFloat() = default;
  explicit BFloat(float value) {
    const uint32_t word = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

/// Converts one element. A float rounds toward zero, and becomes the least i32 or i64 if it is NaN
/// or does not fit. Integers wrap.
template <class To, class From>
To CastElement(From value) {
  if constexpr (std::is_same_v<From, To> || (std::is_integral_v<From> && std::is_integral_v<To>)) {
    return static_cast<To>(value);
  } else if constexpr (!std::is_integral_v<To> || std::is_same_v<To, bool>) {
    return To(static_cast<float>(value));
  } else {
    using Whole = std::conditional_t<sizeof(To) == 8, int64_t, int32_t>;
    constexpr Whole kLeast = std::numeric_limits<Whole>::min();
    constexpr auto kEdge = static_cast<float>(kLeast);
    const auto number = static_cast<float>(value);
    return static_cast<To>(number > kEdge && number < -kEdge ? static_cast<Whole>(number) : kLeast);
  }
}

/// Calls `visit` with a value of the C++ type that stores `type`.
template <class Visitor>
decltype(auto) VisitDType(DType type, const Visitor& visit) {
  switch (type) {
    case DType::kF16:
      return visit(Half{});
    case DType::kBF16:
      return visit(BFloat{});
    case DType::kI32:
      return visit(int32_t{});
    case DType::kI64:
      return visit(int64_t{});
    case DType::kI8:
      return visit(int8_t{});
    case DType::kU8:
      return visit(uint8_t{});
    case DType::kBool:
      return visit(bool{});
    case DType::kF32:
      break;
  }
  return visit(float{});
}

inline int SizeOf(DType type) {
  return VisitDType(type, [](auto element) { return sizeof element; });
}

}  // namespace detfuse
