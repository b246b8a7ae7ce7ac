// The types that a kernel's generated `Params` may name. No kernel includes a toolkit header.
//
// Expects, as every kernel does
//   KERNEL_NAME, Index                    its entry, and the type of offsets
//   Element, Factor                       what is stored, and what is multiplied
//   THREADS, CLUSTER, SHARED_BYTES        its grid
#pragma once

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr int WARPGROUP = 128;

struct f16 {
  u16 bits;
};

struct bf16 {
  u16 bits;
};

// A float32 that is rounded to 10 bits of fraction before it is multiplied.
struct tf32 {
  u32 bits;
};

// `N` values that move in one access, or in whole ones of the widest kind.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T at[N];
};

// The 16 bytes that are the widest access, and one row of a tensor core's 8-row matrices.
using Unit = Vector<u32, 4>;

// A TMA descriptor, encoded by the driver.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// A run-time size that divides a non-negative `int` with one multiplication.
struct Divisor {
  int value;
  u32 multiplier;
  u32 shift;

  DEVICE operator int() const { return value; }
};

DEVICE int operator/(int n, const Divisor& d) { return (__umulhi(n, d.multiplier) + n) >> d.shift; }
DEVICE int operator%(int n, const Divisor& d) { return n - n / d * d.value; }

template <class A, class B>
constexpr bool SAME = false;
template <class A>
constexpr bool SAME<A, A> = true;

template <bool FIRST, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B>
using Choose = typename Choice<FIRST, A, B>::Type;

// How the portable family reads a factor: in whole units along the depth, or in single elements
// with a warp's lanes along the depth or along the outer index.
enum class Access { units, along_depth, along_outer };

enum class Pass { forward, input_grad, weight_grad };

// How two consumer warpgroups divide the work: each tile by its rows or pixels, or tiles in turns.
// One that is alone has every turn.
enum class Sharing { rows, pixels, turns };

// How flat pixels reach shared memory before sm_90: gathered through registers, or by `cp.async`
// from their own tensor or from a packed copy.
enum class Feeding { gathered, copied, packed };

// How Hopper's product finishes a tile: in its fragments and then out by boxes, by runs after
// shared memory, or straight from its fragments by pairs of columns or of swapped rows.
enum class Storing { boxes, runs, pairs, swapped };

// What a product's factor is: a matrix, a convolution's windows by their taps and channels, its
// input channels by the filters' listed taps, a batch's channels by all their pixels, or those
// pixels by their channels. With `planes`, the result lies in planes too.
enum class Form { matrix, windows, filters, images, planes };
