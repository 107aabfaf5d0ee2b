/* Runs any artifact on device tensors, with the runtime library and `watched_driver.c`.
 *
 *   npy_host MODEL.dfa FOLDER INPUT.npy...
 *
 * Each whole set of inputs, in C order and of the ports' types, is one run. It prints the driver's
 * calls in `detfuse_run` and in `detfuse_execution_result_shapes`, and writes each result to
 * FOLDER/RUN.OUTPUT.npy, by their numbers. */
#include <detfuse/detfuse.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern int watching;
int cuInit(unsigned);
int cuCtxCreate_v2(void**, unsigned, int);
int cuStreamCreate(void**, unsigned);
int cuMemAlloc_v2(void**, size_t);
int cuMemcpyHtoD_v2(void*, const void*, size_t);
int cuMemcpyDtoH_v2(void*, const void*, size_t);
int cuCtxSynchronize(void);

enum { kMostPorts = 64 };

static void require(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "%s\n", what);
  exit(1);
}

static void check(detfuse_status* status) { require(!status, detfuse_status_message(status)); }
static void cu(int result) { require(result == 0, "the driver failed"); }

static size_t count_of(const int64_t* shape, int rank) {
  return rank == 0 ? 1 : shape[0] * count_of(shape + 1, rank - 1);
}

static size_t bytes_of(const DLTensor* tensor) {
  return count_of(tensor->shape, tensor->ndim) * tensor->dtype.bits / 8;
}

static DLTensor allocate(const detfuse_port* port, int64_t* shape) {
  DLTensor tensor = {NULL, {kDLCUDA, 0}, port->rank, port->dtype, shape, NULL, 0};
  cu(cuMemAlloc_v2(&tensor.data, bytes_of(&tensor) + 1));
  return tensor;
}

static DLTensor load(const char* path, const detfuse_port* port, int64_t* shape) {
  static char header[1 << 16];
  unsigned char start[10];
  FILE* file = fopen(path, "rb");
  require(file && fread(start, 10, 1, file) && start[6] == 1, "an input is no .npy of version 1");
  const size_t length = start[8] + 256 * start[9];
  header[fread(header, 1, length, file)] = 0;
  char* at = strchr(header, '(');
  require(at && strstr(header, "False"), "an input is not in C order");
  for (int axis = 0; axis < port->rank; ++axis) shape[axis] = strtoll(at + 1, &at, 10);
  const DLTensor tensor = allocate(port, shape);
  const size_t bytes = bytes_of(&tensor);
  char* elements = malloc(bytes + 1);
  require(fread(elements, 1, bytes + 1, file) == bytes, "an input is not of its port's type");
  cu(cuMemcpyHtoD_v2(tensor.data, elements, bytes));
  free(elements);
  fclose(file);
  return tensor;
}

/* The result is the leading corner of the tensor. */
static void save(const char* path, const DLTensor* tensor, const detfuse_shape* shape) {
  const int size = tensor->dtype.bits / 8, rank = tensor->ndim;
  char header[256];
  int length = sprintf(header, "{'descr': '<%c%d', 'fortran_order': False, 'shape': (",
                       "iuf?V?b"[tensor->dtype.code], size);
  for (int axis = 0; axis < rank; ++axis)
    length += sprintf(header + length, "%lld,", (long long)shape->extents[axis]);
  length += sprintf(header + length, ")}\n");
  FILE* file = fopen(path, "wb");
  require(file != NULL, "a result cannot be written");
  fprintf(file, "\x93NUMPY\x01%c%c%c%s", 0, length, 0, header);
  char* elements = malloc(bytes_of(tensor) + 1);
  cu(cuMemcpyDtoH_v2(elements, tensor->data, bytes_of(tensor)));
  for (size_t i = 0; i < count_of(shape->extents, rank); ++i) {
    size_t offset = 0, rest = i, stride = size;
    for (int axis = rank - 1; axis >= 0; --axis) {
      offset += rest % shape->extents[axis] * stride;
      rest /= shape->extents[axis];
      stride *= tensor->shape[axis];
    }
    fwrite(elements + offset, size, 1, file);
  }
  free(elements);
  fclose(file);
}

int main(int argc, char** argv) {
  require(argc > 3, "usage: npy_host MODEL.dfa FOLDER INPUT.npy...");
  detfuse_execution_options options = DETFUSE_OPTIONS(detfuse_execution_options);
  cu(cuInit(0));
  cu(cuCtxCreate_v2(&options.context, 0, 0));
  cu(cuStreamCreate(&options.stream, 1));
  detfuse_plan* plan;
  detfuse_execution* execution;
  check(detfuse_plan_load_file(argv[1], NULL, &plan));
  check(detfuse_execution_create(plan, &options, &execution));
  const int reads = detfuse_plan_input_count(plan), writes = detfuse_plan_output_count(plan);
  require(reads > 0 && (argc - 3) % reads == 0, "each run needs a file for every input");
  require(reads + writes <= kMostPorts, "the model has too many ports");

  for (int run = 0; run < (argc - 3) / reads; ++run) {
    DLTensor tensors[kMostPorts], *outputs = tensors + reads;
    int64_t extents[kMostPorts][DETFUSE_MAX_RANK];
    detfuse_shape shapes[kMostPorts];
    for (int i = 0; i < reads; ++i)
      tensors[i] = load(argv[3 + run * reads + i], detfuse_plan_input(plan, i), extents[i]);
    for (int i = 0; i < writes; ++i) {
      check(detfuse_plan_output_shape(plan, tensors, reads, i, extents[reads + i]));
      outputs[i] = allocate(detfuse_plan_output(plan, i), extents[reads + i]);
    }
    cu(cuCtxSynchronize());

    watching = 1;
    printf("run:");
    check(detfuse_run(execution, tensors, reads, outputs, writes));
    printf("\nshapes:");
    check(detfuse_execution_result_shapes(execution, shapes, writes));
    printf("\n");
    watching = 0;

    cu(cuCtxSynchronize());
    for (int i = 0; i < writes; ++i) {
      char path[4096];
      snprintf(path, sizeof(path), "%s/%d.%d.npy", argv[2], run, i);
      save(path, &outputs[i], &shapes[i]);
    }
  }
  detfuse_execution_release(execution);
  detfuse_plan_release(plan);
  return 0;
}
