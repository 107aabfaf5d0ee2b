/* A driver that is linked to the simulator, and prints each call that launches, copies or waits
 * while `watching` is set. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>

int watching = 0;

/* No function has more than 11 parameters, and each fits a word. */
typedef uintptr_t W;
#define WATCH(name)                                                         \
  int name(W a, W b, W c, W d, W e, W f, W g, W h, W i, W j, W k) {         \
    int (*next)(W, W, W, W, W, W, W, W, W, W, W) = dlsym(RTLD_NEXT, #name); \
    if (watching) printf(" %s", #name);                                     \
    return next(a, b, c, d, e, f, g, h, i, j, k);                           \
  }

WATCH(cuEventSynchronize)
WATCH(cuGraphLaunch)
WATCH(cuLaunchKernel)
WATCH(cuMemFree_v2)
WATCH(cuMemcpyDtoDAsync_v2)
WATCH(cuMemcpyDtoHAsync_v2)
WATCH(cuMemcpyHtoDAsync_v2)
WATCH(cuMemsetD32Async)
WATCH(cuStreamSynchronize)
