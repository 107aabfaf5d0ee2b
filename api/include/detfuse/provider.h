/* What libdetfuse offers its ONNX Runtime provider. `docs/onnx-runtime.md` has the rules. */
#ifndef DETFUSE_PROVIDER_H_
#define DETFUSE_PROVIDER_H_

#include "detfuse.h"

#ifdef __cplusplus
extern "C" {
#endif

/* As `detfuse_divide`, but it leaves what ONNX Runtime computes in a way of its own and, unless
 * greedy, what that is expected to run as fast on `device`, which is DETFUSE_CPU or DETFUSE_CUDA.
 */
DETFUSE_API detfuse_status* detfuse_divide_for_onnxruntime(const void* bytes, size_t size,
                                                           const detfuse_division_options* options,
                                                           int32_t device,
                                                           detfuse_division** division);

/* A plan with the inputs of a part and no kernels. `detfuse_plan_workspace_size` refuses it the
 * shapes for which the part's result might not be the host's. */
DETFUSE_API detfuse_status* detfuse_division_guard(const detfuse_division* division, size_t index,
                                                   detfuse_plan** guard);

#ifdef __cplusplus
}
#endif

#endif /* DETFUSE_PROVIDER_H_ */
