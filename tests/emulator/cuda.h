// As much of CUDA C as a host compiler needs to build passlab's kernels unchanged.
#pragma once

struct Dim3 { unsigned x, y, z; };
extern "C" Dim3 threadIdx, blockIdx, blockDim, gridDim;
extern "C" void emulator_barrier();
extern "C" unsigned long long emulator_shuffle(unsigned long long bits, unsigned source_lane);

#define __global__
#define __device__
#define __align__(n) __attribute__((aligned(n)))
#define __forceinline__ inline
#define __launch_bounds__(...)
// One section holds all shared arrays, so that it can be poisoned before each block.
#define __shared__ static __attribute__((section("cuda_shared")))

inline void __syncthreads() { emulator_barrier(); }

template <typename T>
T __shfl_sync(unsigned, T value, int lane) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = emulator_shuffle(bits, lane);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

inline float __int_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

// Threads never overlap here, so these need no locks.
template <typename T>
T atomicCAS(T* address, T expected, T wanted) {
  const T old = *address;
  if (old == expected) *address = wanted;
  return old;
}

template <typename T>
T atomicAdd(T* address, T value) {
  const T old = *address;
  *address = old + value;
  return old;
}

#define UNARY(name)                                               \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                          \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
namespace cuda_math {
UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(sqrt) UNARY(erf) UNARY(fabs)
UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(trunc)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(sinh) UNARY(cosh) UNARY(tanh)
UNARY(asin) UNARY(acos) UNARY(atan) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(pow) BINARY(fmod) BINARY(copysign)
template <typename T> bool isinf(T x) { return __builtin_isinf(x); }
}
using namespace cuda_math;

// Structs, so that using one as a number without converting it does not compile.
struct __half { _Float16 value; };
inline float __half2float(__half x) { return x.value; }
inline __half __float2half_rn(float x) { return {(_Float16)x}; }

struct __nv_bfloat16 { unsigned short bits; };
inline float __bfloat162float(__nv_bfloat16 x) { return __int_as_float((unsigned)x.bits << 16); }
inline __nv_bfloat16 __float2bfloat16_rn(float x) {
  unsigned bits = __builtin_bit_cast(unsigned, x);
  return {(unsigned short)(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

// Stands for a kernel's argument, whichever pointer type that has.
struct Argument {
  void* pointer;
  template <typename T> operator T*() const { return (T*)pointer; }
};
