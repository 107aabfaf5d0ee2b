// Matrix products whose fragment layouts come from CuTe and CUTLASS, which are known to work on
// hardware. Each computes C[m,n] = A[m,k] * B[n,k]', with C in row-major order.
#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/kernel/default_gemm.h>
#include <cutlass/gemm/threadblock/threadblock_swizzle.h>

#include <cute/tensor.hpp>

using namespace cute;

// One 32x32x32 product by four warps. `Order` is the layout of A and B, in both memories.
template <class Atom, class CopyA, class CopyB, class Order, class T, class Sum>
__device__ void TileProduct(Sum* c, const T* a, const T* b) {
  __shared__ alignas(16) T tiles[2][32 * 32];
  for (int i = threadIdx.x; i < 32 * 32; i += blockDim.x) {
    tiles[0][i] = a[i];
    tiles[1][i] = b[i];
  }
  __syncthreads();

  const auto shape = Shape<_32, _32>{};
  Tensor tile_a = make_tensor(make_smem_ptr(tiles[0]), make_layout(shape, Order{}));
  Tensor tile_b = make_tensor(make_smem_ptr(tiles[1]), make_layout(shape, Order{}));
  Tensor tile_c = make_tensor(make_gmem_ptr(c), make_layout(shape, LayoutRight{}));
  auto mma = make_tiled_mma(Atom{}, Layout<Shape<_2, _2>>{}, Tile<_32, _32, Underscore>{});
  auto mine = mma.get_slice(threadIdx.x);
  Tensor fragment_a = mine.partition_fragment_A(tile_a);
  Tensor fragment_b = mine.partition_fragment_B(tile_b);
  Tensor sums = mine.partition_fragment_C(tile_c);
  clear(sums);

  const auto load = [](auto copier, auto& tile, auto& fragment) {
    auto slice = copier.get_slice(threadIdx.x);
    copy(copier, slice.partition_S(tile), slice.retile_D(fragment));
  };
  load(make_tiled_copy_A(Copy_Atom<CopyA, T>{}, mma), tile_a, fragment_a);
  load(make_tiled_copy_B(Copy_Atom<CopyB, T>{}, mma), tile_b, fragment_b);
  gemm(mma, fragment_a, fragment_b, sums);
  copy(sums, mine.partition_C(tile_c));
}

#define TILE_PRODUCT(name, T, Sum, ...)                             \
  extern "C" __global__ void name(Sum* c, const T* a, const T* b) { \
    TileProduct<__VA_ARGS__>(c, a, b);                              \
  }

// With plain loads, mma is checked alone, so a mistake in it cannot cancel one in ldmatrix.
using Plain = DefaultCopy;
using F16K16 = SM80_16x8x16_F32F16F16F32_TN;
using F16K8 = SM80_16x8x8_F32F16F16F32_TN;
TILE_PRODUCT(f16_k16, half_t, float, F16K16, Plain, Plain, LayoutRight)
TILE_PRODUCT(f16_k8, half_t, float, F16K8, Plain, Plain, LayoutRight)
TILE_PRODUCT(f16_sums, half_t, half_t, SM80_16x8x16_F16F16F16F16_TN, Plain, Plain, LayoutRight)
TILE_PRODUCT(bf16_k16, bfloat16_t, float, SM80_16x8x16_F32BF16BF16F32_TN, Plain, Plain, LayoutRight)
TILE_PRODUCT(bf16_k8, bfloat16_t, float, SM80_16x8x8_F32BF16BF16F32_TN, Plain, Plain, LayoutRight)
TILE_PRODUCT(tf32_k8, tfloat32_t, float, SM80_16x8x8_F32TF32TF32F32_TN, Plain, Plain, LayoutRight)
TILE_PRODUCT(tf32_k4, tfloat32_t, float, SM80_16x8x4_F32TF32TF32F32_TN, Plain, Plain, LayoutRight)
TILE_PRODUCT(f16_x4, half_t, float, F16K16, SM75_U32x4_LDSM_N, Plain, LayoutRight)
TILE_PRODUCT(f16_x2_x1, half_t, float, F16K8, SM75_U32x2_LDSM_N, SM75_U32x1_LDSM_N, LayoutRight)
TILE_PRODUCT(f16_x4_trans, half_t, float, F16K16, SM75_U16x8_LDSM_T, Plain, LayoutLeft)
TILE_PRODUCT(f16_x2_x1_trans, half_t, float, F16K8, SM75_U16x4_LDSM_T, SM75_U16x2_LDSM_T,
             LayoutLeft)

// CUTLASS's whole Ampere GEMM: three stages of cp.async, swizzled ldmatrix, a staged epilogue.
using Pipelined = cutlass::gemm::kernel::DefaultGemm<
    half_t, cutlass::layout::RowMajor, 8, half_t, cutlass::layout::ColumnMajor, 8, float,
    cutlass::layout::RowMajor, float, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
    cutlass::gemm::GemmShape<128, 128, 32>, cutlass::gemm::GemmShape<64, 64, 32>,
    cutlass::gemm::GemmShape<16, 8, 16>, cutlass::epilogue::thread::LinearCombination<float, 4>,
    cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, 3, false,
    cutlass::arch::OpMultiplyAdd>::GemmKernel;

extern "C" __global__ void pipelined(float* c, half_t* a, half_t* b, int m, int n, int k) {
  extern __shared__ uint4 storage[];
  const Pipelined::Params params({m, n, k}, {int(gridDim.x), int(gridDim.y), 1}, {a, k}, {b, k},
                                 {c, n}, {c, n});
  Pipelined()(params, *reinterpret_cast<Pipelined::SharedStorage*>(storage));
}
