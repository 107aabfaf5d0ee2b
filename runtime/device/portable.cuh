// What lets one text be compiled for the interpreter and for the device.
#pragma once

#ifdef __CUDACC__
#define PORTABLE __device__ __forceinline__
#else
#include <math.h>
#include <string.h>
#define PORTABLE inline
#endif

// A product that is never contracted with a sum. The host is built with contraction off.
PORTABLE float Times(float a, float b) {
#ifdef __CUDACC__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}
