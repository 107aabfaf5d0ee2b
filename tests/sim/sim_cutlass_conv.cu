// CUTLASS's Hopper conv, which is known to work on hardware: the kernel or, with HOST, the function
// that makes its parameters, in which CUTLASS encodes the tensor maps.
#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL

#include <cute/tensor.hpp>
#include <cutlass/kernel_hardware_info.hpp>
// The builders need those first.
#include <cutlass/conv/collective/collective_builder.hpp>
#include <cutlass/conv/kernel/conv_universal.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>

using cutlass::half_t;
using cutlass::layout::TensorNHWC;
using Tile = cute::Shape<cute::_64, cute::_64, cute::Shape<cute::_64>>;
using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
constexpr auto kForward = cutlass::conv::Operator::kFprop;

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
    cutlass::epilogue::collective::EpilogueTileAuto, float, float, half_t, TensorNHWC, 8, half_t,
    TensorNHWC, 8, cutlass::epilogue::TmaWarpSpecialized>::CollectiveOp;
using Mainloop = cutlass::conv::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, kForward, half_t, TensorNHWC, 8, half_t,
    TensorNHWC, 8, float, Tile, Cluster, cutlass::conv::collective::StageCount<3>,
    cutlass::conv::collective::KernelScheduleAuto>::CollectiveOp;
using Problem = cutlass::conv::ConvProblemShape<kForward, 2>;
using Conv = cutlass::conv::kernel::ConvUniversal<Problem, Mainloop, Epilogue>;

#ifndef HOST

extern "C" __global__ void __launch_bounds__(Conv::MaxThreadsPerBlock)
    conv(const __grid_constant__ Conv::Params params) {
  extern __shared__ __align__(1024) char storage[];
  Conv()(params, storage);
}

#else

// `sizes` is the map's NHWC and the filter's KRSC, then the near and far pads, the strides and the
// dilations, each with the height first. `launch` gets the grid, the threads and the shared bytes.
extern "C" int prepare(void* out, int* launch, const int* sizes, half_t* y, half_t* x, half_t* w) {
  const int* s = sizes;
  const Problem problem(cutlass::conv::Mode::kCrossCorrelation, {s[0], s[1], s[2], s[3]},
                        {s[4], s[5], s[6], s[7]}, {s[8], s[9]}, {s[10], s[11]}, {s[12], s[13]},
                        {s[14], s[15]}, 1);
  Conv::StrideD stride{};
  cute::for_each(cute::make_seq<3>{},
                 [&](auto i) { cute::get<0, i>(stride) = problem.stride_C[2 - i]; });
  const Conv::Arguments arguments{problem, {x, w}, {{1, 0}, y, stride, y, stride}};
  const Conv::Params params = Conv::to_underlying_arguments(arguments, nullptr);
  const dim3 grid = Conv::get_grid_shape(params);
  const unsigned shape[] = {grid.x, grid.y, grid.z, Conv::MaxThreadsPerBlock,
                            Conv::SharedStorageSize};
  std::memcpy(launch, shape, sizeof(shape));
  std::memcpy(out, &params, sizeof(params));
  return sizeof(params);
}

#endif
