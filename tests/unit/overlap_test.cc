#include "runtime/overlap.h"

#include <random>

#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using testing::HasSubstr;

bool Overlap(const Tensor& a, const Tensor& b) { return !OverlappedInputs({a}, {b}).empty(); }

std::set<const std::byte*> BytesOf(const Tensor& tensor) {
  std::set<const std::byte*> bytes;
  const int size = SizeOf(tensor.dtype);
  ForEachIndex(tensor.shape, [&](const Ints& index) {
    for (int i = 0; i < size; ++i)
      bytes.insert(tensor.data + OffsetOf(index, tensor.strides) * size + i);
  });
  return bytes;
}

TEST(Overlap, IsExactForAnyStridesAndTypes) {
  std::vector<std::byte> memory(8192);
  std::mt19937 random(1);
  const auto draw = [&](int low, int high) { return low + int64_t(random() % (high - low + 1)); };
  const auto view = [&] {
    Tensor tensor{std::array{DType::kU8, DType::kF16, DType::kF32, DType::kI64}[draw(0, 3)]};
    for (int rank = draw(0, 3); tensor.rank() < rank;) {
      tensor.shape.push_back(draw(0, 20) == 0 ? 0 : draw(1, 4));
      tensor.strides.push_back(draw(-24, 24));
    }
    tensor.data = memory.data() + 4096 + draw(-8, 8) * SizeOf(tensor.dtype);
    return tensor;
  };
  int overlapping = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    const Tensor a = view(), b = view();
    const std::set<const std::byte*> bytes = BytesOf(a);
    const bool shared = std::ranges::any_of(BytesOf(b), [&](auto* at) { return bytes.count(at); });
    ASSERT_EQ(Overlap(a, b), shared) << "trial " << trial;
    overlapping += shared;
  }
  EXPECT_THAT(overlapping, testing::AllOf(testing::Gt(500), testing::Lt(4500)));
}

TEST(Overlap, TellsLargeInterleavedViewsApart) {
  constexpr int64_t kRow = 4096, kPlane = kRow * kRow;
  const auto view = [](int64_t offset, const Ints& shape, const Ints& strides) {
    return Tensor{DType::kF32, shape, strides, reinterpret_cast<std::byte*>(4096 + 4 * offset)};
  };
  const Ints map = {8, 32, kRow, kRow}, channels_last = {64 * kPlane, 1, 64 * kRow, 64};
  EXPECT_FALSE(Overlap(view(0, map, channels_last), view(32, map, channels_last)));
  EXPECT_TRUE(Overlap(view(0, map, channels_last), view(31, map, channels_last)));
  const Tensor even = view(0, {64, kRow, kRow / 2}, {kPlane, kRow, 2});
  EXPECT_FALSE(Overlap(even, view(1, {21, kRow / 3, kRow / 4}, {3 * kPlane, 3 * kRow, 4})));
  const Tensor left = view(0, {64, kRow, 100}, {kPlane, kRow, 1});
  EXPECT_FALSE(Overlap(left, view(100, {32, kRow / 2, 9}, {2 * kPlane, 2 * kRow, 3})));
}

TEST(Overlap, OnAGpuIsRefusedInEveryCallThatHasIt) {
  Subject two("graph @g(%x: f32[4]) { %a = relu(%x) %b = tanh(%x) return %a, %b }");
  Execution& execution = two.execution();
  const Tensor buffer = Must(execution.Upload({Floats({12}, std::vector(12, 1.f))}))[0];
  const auto at = [&](int offset, int stride) {
    return Tensor{DType::kF32, {4}, {stride}, buffer.data + offset * sizeof(float)};
  };
  EXPECT_EQ(ErrorOf(execution.Run({at(0, 3)}, {at(1, 3), at(2, 3)})), "OK");
  for (int call = 0; call < 2; ++call) {
    EXPECT_THAT(ErrorOf(execution.Run({at(0, 1)}, {at(8, 1), at(3, 1)})),
                HasSubstr("output \"b\" overlaps input \"x\""));
  }
  EXPECT_THAT(ErrorOf(execution.Run({at(0, 1)}, {at(4, 1), at(7, 1)})),
              HasSubstr("output \"b\" overlaps output \"a\""));
}

}  // namespace
}  // namespace detfuse
