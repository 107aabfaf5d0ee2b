/* The C interface of detfuse. `docs/embedding.md` is its manual.
 *
 * A function that can fail returns a status, which is null on success. The caller releases any
 * other. A failed call leaves nothing else to release. Releasing null does nothing.
 *
 * Start each options struct with DETFUSE_OPTIONS, or pass null for the defaults. Zero is the
 * default of every field, and later versions only add fields at the end.
 */
#ifndef DETFUSE_DETFUSE_H_
#define DETFUSE_DETFUSE_H_

#include <stddef.h>
#include <stdint.h>

/* Any version of DLPack serves. A host that keeps its own elsewhere includes that first. */
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#else
#include "dlpack/dlpack.h"
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using): this is C. */

#define DETFUSE_API __attribute__((visibility("default")))
#define DETFUSE_MAX_RANK 8
/* `detfuse_compile_options options = DETFUSE_OPTIONS(detfuse_compile_options);` */
#ifdef __cplusplus
#define DETFUSE_OPTIONS(type) {sizeof(type)}
#else
#define DETFUSE_OPTIONS(type) {.size = sizeof(type)}
#endif

/* ---- In libdetfuse and libdetfuse_runtime ---- */

/* "0.1.0". */
DETFUSE_API const char* detfuse_version(void);

typedef struct detfuse_status detfuse_status;

typedef enum detfuse_code {
  DETFUSE_OK = 0,
  DETFUSE_INVALID = 1,     /* The model, a tensor or an option is at fault. */
  DETFUSE_UNAVAILABLE = 2, /* There is no driver, compiler or memory, or the GPU failed. */
  DETFUSE_DAMAGED = 3,     /* An artifact is cut short or altered. */
  DETFUSE_INTERNAL = 4,    /* A fault in detfuse. */
  DETFUSE_CANCELLED = 5    /* The caller's detfuse_cancel asked for it. */
} detfuse_code;

DETFUSE_API detfuse_code detfuse_status_code(const detfuse_status* status);
/* It lasts as long as the status. It may quote a model's names, which need not be UTF-8. */
DETFUSE_API const char* detfuse_status_message(const detfuse_status* status);
DETFUSE_API void detfuse_status_release(detfuse_status* status);

/* Gets a plan's warnings, on whichever thread uses the plan. It must not call detfuse. `user`
 * must outlive the plan and its executions. */
typedef struct detfuse_log {
  void (*write)(void* user, const char* message);
  void* user;
} detfuse_log;

/* A compiled model. Any number of threads and executions may share one. */
typedef struct detfuse_plan detfuse_plan;

typedef enum detfuse_device {
  DETFUSE_AUTO =
      0, /* What the artifact or `archs` has. If both or neither, a GPU before the CPU. */
  DETFUSE_CUDA = 1,
  DETFUSE_CPU = 2
} detfuse_device;

typedef struct detfuse_artifact_options {
  size_t size;
  detfuse_log log;
  const char* cache_dir; /* For the verdicts of first-use validation. "" for none. */
  int32_t device;        /* A detfuse_device. */
  int32_t lasting;       /* Promises that bytes in memory outlive the plan and its executions. */
} detfuse_artifact_options;

/* Read an artifact. A plan for the CPU maps its weights from a file, so replace that file only by a
 * rename. From memory they are copied, unless the bytes are `lasting` and aligned to 64. */
DETFUSE_API detfuse_status* detfuse_plan_load_file(const char* path,
                                                   const detfuse_artifact_options* options,
                                                   detfuse_plan** plan);
DETFUSE_API detfuse_status* detfuse_plan_load_memory(const void* bytes, size_t size,
                                                     const detfuse_artifact_options* options,
                                                     detfuse_plan** plan);
/* Writes an artifact. */
DETFUSE_API detfuse_status* detfuse_plan_save(const detfuse_plan* plan, const char* path);
/* Its executions keep what they need of it. */
DETFUSE_API void detfuse_plan_release(detfuse_plan* plan);

/* Where its executions run: DETFUSE_CUDA or DETFUSE_CPU. */
DETFUSE_API int32_t detfuse_plan_device(const detfuse_plan* plan);

/* An input or output. Its pointers last as long as the plan. */
typedef struct detfuse_port {
  const char* name;
  const char* type; /* "f16[n,256,h,w] channels_last" */
  DLDataType dtype;
  int32_t rank;
  int32_t channels_last;           /* Whether that layout is the fast one. Any strides work. */
  int64_t shape[DETFUSE_MAX_RANK]; /* -1 where only a call can tell. */
} detfuse_port;

DETFUSE_API size_t detfuse_plan_input_count(const detfuse_plan* plan);
DETFUSE_API size_t detfuse_plan_output_count(const detfuse_plan* plan);
/* Null past the count. */
DETFUSE_API const detfuse_port* detfuse_plan_input(const detfuse_plan* plan, size_t index);
DETFUSE_API const detfuse_port* detfuse_plan_output(const detfuse_plan* plan, size_t index);

/* Whether only the data can tell this extent of an output, as with the boxes that NMS keeps. */
DETFUSE_API int32_t detfuse_plan_output_is_bounded(const detfuse_plan* plan, size_t output,
                                                   int32_t axis);

/* The kernels, guards and refusals, as `detfuse explain` prints them. It lasts as long as the plan.
 */
DETFUSE_API const char* detfuse_plan_explain(const detfuse_plan* plan);

/* These two read only the inputs' types and shapes. `shape` needs room for the output's rank.
 * It is the shape to allocate, in which a bounded extent is the most that it can be. */
DETFUSE_API detfuse_status* detfuse_plan_output_shape(const detfuse_plan* plan,
                                                      const DLTensor* inputs, size_t input_count,
                                                      size_t output, int64_t* shape);
/* Enough for any strides, on any of the plan's architectures. */
DETFUSE_API detfuse_status* detfuse_plan_workspace_size(const detfuse_plan* plan,
                                                        const DLTensor* inputs, size_t input_count,
                                                        size_t* bytes);

/* A plan on one stream of one GPU, or on the CPU. Use it from one thread at a time. */
typedef struct detfuse_execution detfuse_execution;

/* Device memory, aligned to 256 bytes. `allocate` returns null if there is none. Both are
 * called in the execution's context, with its stream. */
typedef struct detfuse_allocator {
  void* (*allocate)(void* user, size_t bytes, void* stream);
  void (*release)(void* user, void* memory, size_t bytes, void* stream);
  void* user;
} detfuse_allocator;

/* The host's own threads, in place of an execution's. `run` calls `work(job)` on up to `threads`
 * of them, and at least once. It returns when every call has. */
typedef struct detfuse_team {
  void (*run)(void* user, void (*work)(void* job), void* job, int32_t threads);
  void* user;
} detfuse_team;

typedef struct detfuse_execution_options {
  size_t size;
  /* The context is this CUcontext, else the stream's, else the calling thread's, else the GPU's
   * primary one. The caller's context, stream and allocator must outlive the execution. */
  void* context;
  void* stream; /* A CUstream or cudaStream_t. With cudaStreamPerThread, keep to one thread. */
  /* If `has_device` is set, the GPU, by ordinal. A thread's context on another is passed over. */
  int32_t has_device, device;
  int32_t threads;             /* On the CPU. By default, one for each usable core. */
  detfuse_allocator allocator; /* For the workspace and a run's counts, on a GPU. */
  detfuse_team team;           /* On the CPU. */
  int64_t simulated; /* Runs a plan for GPUs on the simulator, as its first architecture. */
} detfuse_execution_options;

/* Loads the kernels and weights, unless an execution in that context has them. It may wait for the
 * stream, so call it outside a capture. */
DETFUSE_API detfuse_status* detfuse_execution_create(const detfuse_plan* plan,
                                                     const detfuse_execution_options* options,
                                                     detfuse_execution** execution);
/* Waits for the stream or, while that is being captured, for its own earlier runs alone. Graphs
 * that captured its runs must not be launched afterwards. */
DETFUSE_API void detfuse_execution_release(detfuse_execution* execution);

/* Later runs use this memory, aligned to 256 bytes. With null, as at first, each borrows from a
 * pool that all plans on the CPU, or in one context, share. An execution with an allocator has a
 * pool to itself. A pool shrinks after about a hundred small runs. */
DETFUSE_API detfuse_status* detfuse_execution_set_workspace(detfuse_execution* execution,
                                                            void* memory, size_t bytes);

/* Later runs use this stream of the same context, which the caller has made wait for earlier ones.
 */
DETFUSE_API detfuse_status* detfuse_execution_set_stream(detfuse_execution* execution,
                                                         void* stream);

/* Takes tensors in the order of the ports. Outputs that overlap each other are refused, as on a
 * device is an output that overlaps an input.
 * Bools, of DLPack's type code 6, must be 0 or 1.
 * On device tensors it queues the work and returns. On host tensors it returns with the results. */
DETFUSE_API detfuse_status* detfuse_run(detfuse_execution* execution, const DLTensor* inputs,
                                        size_t input_count, const DLTensor* outputs,
                                        size_t output_count);

typedef struct detfuse_shape {
  int64_t rank;
  int64_t extents[DETFUSE_MAX_RANK];
} detfuse_shape;

/* The true shape of each output of the last run, or an error that only the device could find, such
 * as an index out of range. A result is the leading corner of its output, with that output's
 * strides. It waits for the stream only if the plan has counts or checks indices. */
DETFUSE_API detfuse_status* detfuse_execution_result_shapes(detfuse_execution* execution,
                                                            detfuse_shape* shapes,
                                                            size_t output_count);

/* The boxes of the last run that were not finite or named no image. Waits for the stream. */
DETFUSE_API detfuse_status* detfuse_execution_invalid_boxes(detfuse_execution* execution,
                                                            int64_t* count);

/* ---- In libdetfuse alone. Lists of strings end with a null. ---- */

typedef struct detfuse_graph detfuse_graph;

typedef struct detfuse_graph_options {
  size_t size;
  const char* const* shapes; /* Each is "NAME=n,3,h,w". */
  const char* const* from;   /* Tensors at which to cut the model. */
  const char* const* to;
  int32_t no_pyramids; /* Leaves a pyramid pooler as its separate nodes. */
  const char* folder;  /* Holds the weights that a model in memory names. */
  const char* pixels;  /* As "letterbox,bgr": the image input becomes 8-bit frames. */
} detfuse_graph_options;

typedef enum detfuse_format { DETFUSE_ONNX = 0, DETFUSE_DFIR = 1 } detfuse_format;

/* Reads a .dfir file or, under any other name, an ONNX file. */
DETFUSE_API detfuse_status* detfuse_graph_load_file(const char* path,
                                                    const detfuse_graph_options* options,
                                                    detfuse_graph** graph);
DETFUSE_API detfuse_status* detfuse_graph_load_memory(const void* bytes, size_t size,
                                                      int32_t format, /* A detfuse_format. */
                                                      const detfuse_graph_options* options,
                                                      detfuse_graph** graph);
/* An empty graph, to build op by op. */
DETFUSE_API detfuse_status* detfuse_graph_create(detfuse_graph** graph);
DETFUSE_API void detfuse_graph_release(detfuse_graph* graph);

/* Names a value that was added to one graph, and is never 0. Types and attributes are spelled as in
 * .dfir text. */
typedef int64_t detfuse_value;

/* `type` is as "f32[n,3,h,w]". */
DETFUSE_API detfuse_status* detfuse_graph_add_input(detfuse_graph* graph, const char* name,
                                                    const char* type, detfuse_value* value);
/* Copies a host tensor. */
DETFUSE_API detfuse_status* detfuse_graph_add_constant(detfuse_graph* graph, const DLTensor* tensor,
                                                       detfuse_value* value);
/* `attributes` are as "strides=[2,2], groups=4", and `dtype` is as "f16". Null gives the defaults.
 */
DETFUSE_API detfuse_status* detfuse_graph_add_op(detfuse_graph* graph, const char* op,
                                                 const detfuse_value* operands,
                                                 size_t operand_count, const char* attributes,
                                                 const char* dtype, detfuse_value* value);
DETFUSE_API detfuse_status* detfuse_graph_add_output(detfuse_graph* graph, const char* name,
                                                     detfuse_value value);
/* The ops added from now on are said to come from `name`, in messages and explanations. */
DETFUSE_API detfuse_status* detfuse_graph_set_source(detfuse_graph* graph, const char* name);
/* Asks that an output's fast layout be channels-last. Its port tells whether it is. */
DETFUSE_API detfuse_status* detfuse_graph_prefer_channels_last(detfuse_graph* graph,
                                                               detfuse_value value);
/* As "f32[n,8,(h+1)/2,w]". It lasts until the graph is next used. */
DETFUSE_API detfuse_status* detfuse_graph_type_of(detfuse_graph* graph, detfuse_value value,
                                                  const char** type);

typedef enum detfuse_precision {
  DETFUSE_FP32 = 0,
  DETFUSE_TF32 = 1,
  DETFUSE_FP16 = 2,
  DETFUSE_BF16 = 3
} detfuse_precision;

/* A compilation asks often, on any of its threads, whether to stop. Once `requested` has returned
 * other than 0, it must go on doing so. It must not call detfuse. */
typedef struct detfuse_cancel {
  int32_t (*requested)(void* user);
  void* user;
} detfuse_cancel;

/* The fields mean what the command's flags of these names do. */
typedef struct detfuse_compile_options {
  size_t size;
  detfuse_log log;
  int32_t device;    /* A detfuse_device. */
  int32_t precision; /* A detfuse_precision. */
  const char* archs; /* "sm_80,sm_90a" or "avx2,aarch64". By default, this machine's. */
  int32_t native_edges, no_fuse, threads;
  const char* const* exclude;
  const char* const* disable;
  const char* tuning;
  const char* cache_dir; /* "" for none. */
  const char* dump_dir;
  detfuse_cancel cancel;
  const char* const* keep_fp32;
} detfuse_compile_options;

/* Leaves the graph as it was, and does not need it afterwards. */
DETFUSE_API detfuse_status* detfuse_compile(const detfuse_graph* graph,
                                            const detfuse_compile_options* options,
                                            detfuse_plan** plan);

/* A whole ONNX model, divided into parts that compile and the rest, which is the host's to run. */
typedef struct detfuse_division detfuse_division;

typedef struct detfuse_file {
  const char* name;
  const void* bytes;
  size_t size;
} detfuse_file;

typedef struct detfuse_division_options {
  size_t size;
  const char* const* exclude; /* Patterns of the names of nodes to leave. */
  const char* folder;         /* Holds the weights that the model names. */
  int64_t greedy;             /* Takes even what does not repay a hand-over. */
  /* Stand for files in the folder, up to one whose name is null. Their bytes are not copied, and
   * must outlast the division. */
  const detfuse_file* files;
  /* Lets a part take NMS and NonZero. The host must then read its outputs' true shapes with
   * detfuse_execution_result_shapes. */
  int64_t counts;
} detfuse_division_options;

/* Its pointers last as long as the division. */
typedef struct detfuse_part {
  /* Its ports have the tensors' names. It may need fewer inputs than its nodes read. A map that
   * passes only between parts is fastest channels-last. */
  const detfuse_graph* graph;
  const size_t* nodes; /* Their places in the model. No node is in two parts. */
  size_t node_count;
} detfuse_part;

DETFUSE_API detfuse_status* detfuse_divide(const void* bytes, size_t size,
                                           const detfuse_division_options* options,
                                           detfuse_division** division);
/* In an order in which they can run. Null past the last. */
DETFUSE_API const detfuse_part* detfuse_division_part(const detfuse_division* division,
                                                      size_t index);
/* Why nodes are in no part. Null past the last. */
DETFUSE_API const char* detfuse_division_reason(const detfuse_division* division, size_t index);
DETFUSE_API void detfuse_division_release(detfuse_division* division);

/* The same division, for a host with graphs of another kind. */
typedef enum detfuse_role {
  DETFUSE_HOST = 0,  /* Only the host can run it. */
  DETFUSE_LIGHT = 1, /* A plan can, and does when that costs no hand-over. */
  DETFUSE_HEAVY = 2  /* It is worth a plan by itself. */
} detfuse_role;

typedef struct detfuse_vertex {
  const size_t* operands; /* The places of earlier vertices. */
  size_t operand_count;
  int32_t role;   /* A detfuse_role. */
  int32_t stage;  /* Set to how many plans must have run before it. */
  int32_t inside; /* Set to whether the plan of its stage holds it. Any other light vertex may run
                     on either side. */
} detfuse_vertex;

DETFUSE_API detfuse_status* detfuse_assign_stages(detfuse_vertex* vertices, size_t count);

/* NOLINTEND(modernize-use-using) */

#ifdef __cplusplus
}
#endif

#endif /* DETFUSE_DETFUSE_H_ */
