// What NVRTC knows with no header. Standard headers would make each compile several times slower.
#pragma once

#define __device__
#define __host__
#define __global__ __attribute__((visibility("default")))
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __maxnreg__(...)
#define __align__(bytes) alignas(bytes)

struct Coordinate {
  unsigned x;
};
extern Coordinate threadIdx, blockIdx, blockDim, gridDim;

extern "C" {
void* memcpy(void*, const void*, decltype(sizeof 0)) noexcept;
double exp(double) noexcept;
double erf(double) noexcept;
double tanh(double) noexcept;
double fma(double, double, double) noexcept;
float expf(float) noexcept;
float erff(float) noexcept;
float tanhf(float) noexcept;
float fmaf(float, float, float) noexcept;
}

namespace stand_in {

[[noreturn]] [[gnu::format(printf, 1, 2)]] void fail(const char* format, ...);

// Every lane of `mask` gives a value and gets that of lane `source`.
unsigned long long shuffle(unsigned mask, unsigned long long value, unsigned source);

template <class T>
T shuffled(unsigned mask, T value, unsigned source) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = shuffle(mask, bits, source);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace stand_in

void __syncthreads();
void __syncwarp(unsigned mask = ~0u);
unsigned __ballot_sync(unsigned mask, bool vote);
unsigned long long __cvta_generic_to_shared(const void* pointer);

inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
inline bool __all_sync(unsigned mask, bool vote) { return !__ballot_sync(mask, !vote); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return stand_in::shuffled(mask, value, (threadIdx.x % 32 & -width) | (source & (width - 1)));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flipped) {
  return stand_in::shuffled(mask, value, (threadIdx.x ^ flipped) % 32);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, unsigned width = 32) {
  const unsigned lane = threadIdx.x % 32;
  return stand_in::shuffled(mask, value, lane % width >= delta ? lane - delta : lane);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, unsigned width = 32) {
  const unsigned lane = threadIdx.x % 32;
  return stand_in::shuffled(mask, value, lane % width + delta < width ? lane + delta : lane);
}

// Threads switch only where they wait, so every update is atomic.
template <class T>
T atomicAdd(T* address, T value) {
  const T old = *address;
  *address = old + value;
  return old;
}

template <class T>
T __ldg(const T* address) {
  return *address;
}

template <class T>
constexpr T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}

inline void __threadfence() {}
inline void __trap() { stand_in::fail("the kernel trapped"); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (1ull * high << 32 | low) >> shift % 32;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = 1ull * high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

#define __expf(x) expf(x)
#define __fdividef(x, y) ((x) / (y))
