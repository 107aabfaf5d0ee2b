/* Runs a model that the build compiled and embedded. It needs only the runtime library, and runs on
 * the machine's GPU, or else its CPU. */
#include <detfuse/detfuse.h>
#include <stdio.h>
#include <stdlib.h>

#include "blur.h"

static void check(detfuse_status* status) {
  if (status == NULL) return;
  fprintf(stderr, "%s\n", detfuse_status_message(status));
  exit(1);
}

int main(void) {
  detfuse_plan* plan;
  detfuse_execution* execution;
  check(detfuse_plan_load_memory(blur_bytes, blur_size, NULL, &plan));
  check(detfuse_execution_create(plan, NULL, &execution));

  static float map[8 * 16 * 16], boxes[] = {2, 2, 9, 12}, pooled[8 * 2 * 2];
  for (int i = 0; i < 8 * 16 * 16; ++i) map[i] = 1;
  int64_t batch[] = {0}, map_shape[] = {1, 8, 16, 16}, box_shape[] = {1, 4}, shape[4];
  const DLDevice host = {kDLCPU, 0};
  const DLDataType f32 = {kDLFloat, 32, 1}, i64 = {kDLInt, 64, 1};
  const DLTensor inputs[] = {{map, host, 4, f32, map_shape, NULL, 0},
                             {boxes, host, 2, f32, box_shape, NULL, 0},
                             {batch, host, 1, i64, box_shape, NULL, 0}};
  check(detfuse_plan_output_shape(plan, inputs, 3, 0, shape));
  const DLTensor output = {pooled, host, 4, f32, shape, NULL, 0};
  check(detfuse_run(execution, inputs, 3, &output, 1));
  printf("pooled %.2f\n", pooled[0]);

  detfuse_execution_release(execution);
  detfuse_plan_release(plan);
  return 0;
}
