// The epilogue of a warp's part of a tile.
//
// One slab at a time passes through the warp's own part of shared memory. Each lane then has runs
// of VECTOR columns, the same ones in every row, so that all tensors move in whole lines.
//
// Expects
//   VECTOR, p.rows, p.columns
#pragma once

#include "common/fusion/epilogue.cuh"
#include "common/lined/phases.cuh"

// See `IS_PAIRED` in factor.cuh.
template <int COLUMNS, bool PAIRS_ROWS, bool PAIRS_COLUMNS>
class SlabStore {
  static constexpr int RUNS = COLUMNS / VECTOR;
  static constexpr int LANES = RUNS > 16 ? 32 : RUNS > 8 ? 16 : RUNS > 4 ? 8 : RUNS > 2 ? 4 : 2;
  static constexpr int TURNS = ceil_div(RUNS, LANES), PASSES = 16 / (32 / LANES);
  // The margin keeps the fragments' stores off each other's banks.
  static constexpr int PITCH = COLUMNS + 8;

 public:
  static constexpr int BYTES = PRODUCTS * 16 * PITCH * sizeof(float);

  DEVICE SlabStore(const Params& p, u8* room, Index first_column, Index split)
      : p_(p), room_(reinterpret_cast<float*>(room)), first_column_(first_column), split_(split) {
#pragma unroll
    for (int i = 0; !SPLIT && i < TURNS * VECTOR; ++i) {
      const Index channel =
          smaller<Index>(first_column + column_of(i / VECTOR) + i % VECTOR, p.columns - 1);
      terms_[i] = Epilogue::terms_of(p, channel);
#pragma unroll
      for (int n = 0; n < PRODUCTS; ++n) biases_[n][i] = bias_of(p, n, channel);
    }
  }

  // `sums` has four values for each strip of each product.
  DEVICE void finish(Index first_row, Index phase, const float* sums) const {
    Place places[PASSES * TURNS];
    Epilogue::Inputs<VECTOR> inputs[PASSES * TURNS];
#pragma unroll
    for (int run = 0; run < PASSES * TURNS; ++run) {
      const Index row = first_row + row_of(run / TURNS), column = column_of(run % TURNS);
      const Index own = pixel_of_phase(p_, row, phase);
      places[run] = {own * p_.columns + first_column_ + column,
                     row < p_.rows && (PHASES == 1 || own >= 0) && column < COLUMNS &&
                         first_column_ + column < p_.columns};
      if (!SPLIT) inputs[run] = Epilogue::fetch<VECTOR>(p_, places[run]);
    }
    stage(sums);
#pragma unroll
    for (int run = 0; run < PASSES * TURNS; ++run) {
      const int first = run % TURNS * VECTOR;
      const int column = smaller(column_of(run % TURNS), COLUMNS - VECTOR);
      Vector<float, VECTOR> values[PRODUCTS];
#pragma unroll
      for (int n = 0; n < PRODUCTS; ++n) {
        values[n] = load<Vector<float, VECTOR>>(staged(n, row_of(run / TURNS), column));
        if (SPLIT && places[run].exists)
          store(p_.partials + (split_ * PRODUCTS + n) * p_.elements + places[run].offset,
                values[n]);
      }
      if (SPLIT) continue;
      const auto value_of = [&](int n, int e) {
        const float sum = values[n % PRODUCTS].at[e];
        return (n == 0 ? HAS_BIAS : HAS_UP_BIAS) ? sum + biases_[n % PRODUCTS][first + e] : sum;
      };
      const auto terms_of = [&](int e) { return terms_[first + e]; };
      Epilogue::write<VECTOR>(p_, places[run],
                              Epilogue::evaluate<VECTOR>(p_, inputs[run], value_of, terms_of));
    }
  }

 private:
  static DEVICE int lane() { return threadIdx.x % 32; }
  static DEVICE int row_of(int pass) { return pass * (32 / LANES) + lane() / LANES; }
  static DEVICE int column_of(int turn) { return (turn * LANES + lane() % LANES) * VECTOR; }

  DEVICE float* staged(int product, int row, int column) const {
    return room_ + (product * 16 + row) * PITCH + column;
  }

  DEVICE void stage(const float* sums) const {
    __syncwarp();
#pragma unroll
    for (int n = 0; n < PRODUCTS * COLUMNS / 8; ++n) {
      const int half = n % 2, product = n / 2 * 16 / COLUMNS, column = n / 2 * 16 % COLUMNS;
      const int row = PAIRS_ROWS ? lane() / 4 * 2 + half : half * 8 + lane() / 4;
      const float *left = sums + n / 2 * 8 + 2 * half, *right = left + 4;
      float* target = staged(product, row, column + lane() % 4 * (PAIRS_COLUMNS ? 4 : 2));
      if constexpr (PAIRS_COLUMNS) {
        store(target, Vector<float, 4>{left[0], right[0], left[1], right[1]});
      } else {
        store(target, Vector<float, 2>{left[0], left[1]});
        store(target + 8, Vector<float, 2>{right[0], right[1]});
      }
    }
    __syncwarp();
  }

  const Params& p_;
  float* const room_;
  const Index first_column_, split_;
  Epilogue::Terms terms_[TURNS * VECTOR];
  float biases_[PRODUCTS][TURNS * VECTOR];
};
