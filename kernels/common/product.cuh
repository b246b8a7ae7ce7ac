// A problem as slices of c[rows, columns] = a[rows, depth] * b[columns, depth]^T.
//
// An element's address and image coordinates are the sum of a part that depends on its outer index
// and one that depends on its depth. A `Product` supplies the two parts; that is all it takes to
// read a strided matrix, or a convolution's windows, as a plain factor.
#pragma once

#include "common/epilogue.cuh"

struct Outer {
  const Element* data;
  Index at[3];
};

struct Depth {
  Index offset;
  Index at[3];
  bool exists;
};

// Where a row or a column of `c` lies.
struct Place {
  Index offset;
  bool exists;
};

// The first stage of STAGE depths, from `first` on, that has any terms. Depths that do not exist
// come in aligned runs of `Product::GAP_DEPTH`.
template <int STAGE, class Product>
DEVICE Index first_with_terms(const Product& product, Index first, Index end) {
  if constexpr (Product::GAP_DEPTH % STAGE == 0) {
    while (first < end && !product.a_depth(first).exists) first += STAGE;
  }
  return first;
}

// Writes one run, in one access if its places are `adjacent` and the first is aligned.
template <class T, int N>
DEVICE void store_run(T* tensor, Index offset, const Place (&places)[N], bool adjacent,
                      const Sum (&values)[N]) {
  const auto narrowed = narrow<T>(values);
  if (adjacent && (offset + places[0].offset) % N == 0) {
    store(tensor + offset + places[0].offset, narrowed);
  } else {
#pragma unroll
    for (int e = 0; e < N; ++e) {
      if (places[e].exists) tensor[offset + places[e].offset] = narrowed.at[e];
    }
  }
}

// Writes a run of one split's sums, or finishes a run of products that have their biases.
template <int N>
DEVICE void store_products(const Params& p, Index split, Index offset, const Place (&places)[N],
                           bool adjacent, Sum (&values)[PRODUCTS][N]) {
#pragma unroll
  for (int n = 0; n < PRODUCTS; ++n) {
    if (SPLIT) {
      store_run(p.partials, (split * PRODUCTS + n) * p.elements + offset, places, adjacent,
                values[n]);
    } else if (SAVES_PRODUCTS) {
      store_run(saved_product(p, n), offset, places, adjacent, values[n]);
    }
  }
  if (SPLIT) return;
#pragma unroll
  for (int e = 0; e < N; ++e) values[0][e] = combine(values[0][e], values[PRODUCTS - 1][e]);
  store_run(p.result, offset, places, adjacent, values[0]);
}
