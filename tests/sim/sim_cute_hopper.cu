// wgmma's descriptors and fragments, and the TMA's swizzles, as CuTe lays them out.
#include <cute/tensor.hpp>

using namespace cute;

// C[64,24] = A[64,64] * B[24,64]', all in row-major order.
template <class Atom, class Swizzled, class T>
__device__ void WarpgroupProduct(float* c, const T* a, const T* b) {
  __shared__ alignas(1024) T tiles[2][64 * 64];
  const auto global = [](auto* data, auto shape) {
    return make_tensor(make_gmem_ptr(data), make_layout(shape, LayoutRight{}));
  };
  Tensor tile_a =
      make_tensor(make_smem_ptr(tiles[0]), tile_to_shape(Swizzled{}, Shape<_64, _64>{}));
  Tensor tile_b =
      make_tensor(make_smem_ptr(tiles[1]), tile_to_shape(Swizzled{}, Shape<_24, _64>{}));
  for (int i = threadIdx.x; i < 64 * 64; i += blockDim.x) {
    tile_a(i / 64, i % 64) = a[i];
    if (i < 24 * 64) tile_b(i / 64, i % 64) = b[i];
  }
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();

  auto mma = make_tiled_mma(Atom{});
  auto mine = mma.get_slice(threadIdx.x);
  Tensor tile_c = global(c, Shape<_64, _24>{});
  Tensor fragment_a = mine.partition_fragment_A(tile_a);
  Tensor sums = mine.partition_fragment_C(tile_c);
  if constexpr (sizeof(typename Atom::ARegisters) > 8) {
    copy(mine.partition_A(global(a, Shape<_64, _64>{})), fragment_a);
    Tensor words = recast<uint32_t>(fragment_a);
    warpgroup_fence_operand(words);
  }
  clear(sums);
  warpgroup_fence_operand(sums);
  warpgroup_arrive();
  gemm(mma, fragment_a, mine.partition_fragment_B(tile_b), sums);
  warpgroup_commit_batch();
  warpgroup_wait<0>();
  warpgroup_fence_operand(sums);
  copy(sums, mine.partition_C(tile_c));
}

#define PRODUCT(name, T, swizzle, ...)                                          \
  extern "C" __global__ void name(float* c, const T* a, const T* b) {           \
    WarpgroupProduct<__VA_ARGS__, GMMA::Layout_K_##swizzle##_Atom<T>>(c, a, b); \
  }

constexpr auto kK = GMMA::Major::K;
PRODUCT(f16_plain, half_t, INTER, SM90_64x8x16_F32F16F16_SS<kK, kK>)
PRODUCT(f16_32, half_t, SW32, SM90_64x8x16_F32F16F16_SS<kK, kK>)
PRODUCT(f16_64, half_t, SW64, SM90_64x8x16_F32F16F16_SS<kK, kK>)
PRODUCT(f16_128, half_t, SW128, SM90_64x8x16_F32F16F16_SS<kK, kK>)
PRODUCT(f16_registers, half_t, SW128, SM90_64x8x16_F32F16F16_RS<kK, kK>)
PRODUCT(bf16_registers, bfloat16_t, SW64, SM90_64x8x16_F32BF16BF16_RS<kK, kK>)
PRODUCT(tf32_128, tfloat32_t, SW128, SM90_64x8x8_F32TF32TF32_SS_TN<>)
PRODUCT(tf32_registers, tfloat32_t, SW32, SM90_64x8x8_F32TF32TF32_RS_TN<>)

// Loads a box of 16 rows from (x, y), and reads it back through the layout of that swizzle.
template <class Swizzled>
__device__ void LoadBox(half_t* out, const TmaDescriptor& map, int x, int y) {
  constexpr int kWidth = size<1>(Swizzled{});
  __shared__ alignas(1024) half_t data[16 * kWidth];
  __shared__ uint64_t landed;
  if (threadIdx.x == 0) {
    initialize_barrier(landed);
    asm volatile("fence.proxy.async;" ::: "memory");
    set_barrier_transaction_bytes(landed, sizeof(data));
    SM90_TMA_LOAD_2D::copy(&map, &landed, uint64_t(TMA::CacheHintSm90::EVICT_NORMAL), data, x, y);
  }
  __syncthreads();
  wait_barrier(landed, 0);
  Tensor box =
      make_tensor(make_smem_ptr(data), tile_to_shape(Swizzled{}, Shape<_16, Int<kWidth>>{}));
  for (int i = threadIdx.x; i < 16 * kWidth; i += blockDim.x) out[i] = box(i / kWidth, i % kWidth);
}

#define BOX(name, swizzle)                                                                       \
  extern "C" __global__ void name(half_t* out, const __grid_constant__ TmaDescriptor map, int x, \
                                  int y) {                                                       \
    LoadBox<GMMA::Layout_K_##swizzle##_Atom<half_t>>(out, map, x, y);                            \
  }

BOX(box_0, INTER)
BOX(box_1, SW32)
BOX(box_2, SW64)
BOX(box_3, SW128)
