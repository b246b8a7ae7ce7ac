// Conversions between float32 and the narrow types, to nearest with ties to even.
#include "machine.h"

namespace {

u32 round_off(u32 bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

}  // namespace

float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }

float widen(f16 x) {
  const u32 magnitude = x.bits & 0x7fff;
  const float wide = magnitude >= 0x7c00  ? __uint_as_float(magnitude << 13 | 0x7f800000)
                     : magnitude >= 0x400 ? __uint_as_float((magnitude << 13) + (112 << 23))
                                          : magnitude * 0x1p-24f;
  return x.bits >> 15 ? -wide : wide;
}

u32 round_to_tf32(u32 bits) {
  return __builtin_isnan(__uint_as_float(bits)) ? 0x7fffe000 : round_off(bits, 13) << 13;
}

u32 stand_in::narrow_to_bf16(float x) {
  return __builtin_isnan(x) ? 0x7fff : round_off(__float_as_uint(x), 16);
}

u32 stand_in::narrow_to_f16(float x) {
  if (__builtin_isnan(x)) return 0x7fff;
  const u32 sign = __float_as_uint(x) >> 31 << 15;
  const float magnitude = __builtin_fabsf(x);
  if (magnitude < 0x1p-14f) return sign | u32(__builtin_rintf(magnitude * 0x1p24f));
  return sign | min(round_off(__float_as_uint(magnitude) - (112 << 23), 13), 0x7c00u);
}
