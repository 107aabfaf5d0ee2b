#include "runtime/dtype.h"

#include <gtest/gtest.h>

#include <cmath>

namespace detfuse {
namespace {

// For each pair of neighbouring finite values: both survive, and what lies between goes to the
// nearer, or on a tie to the even one.
template <class T>
void CheckRounding(uint16_t infinity) {
  const auto value = [](uint16_t bits) { return static_cast<float>(std::bit_cast<T>(bits)); };
  for (uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const float low = value(bits), high = value(bits + 1), middle = low + (high - low) / 2;
    ASSERT_EQ(T(low).bits, bits);
    ASSERT_EQ(T(-low).bits, bits | 0x8000);
    ASSERT_EQ(T(std::nextafter(middle, low)).bits, bits);
    ASSERT_EQ(T(std::nextafter(middle, high)).bits, bits + 1);
    ASSERT_EQ(T(middle).bits, bits + bits % 2);
  }
  EXPECT_EQ(value(infinity), INFINITY);
  EXPECT_EQ(T(INFINITY).bits, infinity);
  EXPECT_TRUE(std::isnan(static_cast<float>(T(NAN))));
}

TEST(Half, RoundsToNearestEven) {
  CheckRounding<Half>(0x7c00);
  EXPECT_EQ(Half(1).bits, 0x3c00);
  EXPECT_EQ(Half(0x1p-24f).bits, 1);
  EXPECT_EQ(Half(65519).bits, 0x7bff);
  EXPECT_EQ(Half(65520).bits, 0x7c00);
}

TEST(BFloat, RoundsToNearestEven) {
  CheckRounding<BFloat>(0x7f80);
  EXPECT_EQ(BFloat(1).bits, 0x3f80);
}

}  // namespace
}  // namespace detfuse
