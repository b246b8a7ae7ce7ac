// A problem as slices of c[rows, columns] = a[rows, depth] * b[columns, depth]^T.
//
// An element's address and image coordinates are the sum of a part that depends on its outer index
// and one that depends on its depth. A `Product` supplies the two parts; that is all it takes to
// read a strided matrix, or a convolution's windows, as a plain factor.
//
// Expects
//   p.rows, p.columns, p.depth
//   A_ACCESS, B_ACCESS                    how each factor is read
#pragma once

#include "common/values.cuh"

struct Outer {
  const Element* data;
  Index at[3];
};

struct Depth {
  Index offset;
  Index at[3];
  bool exists;
};

// What a `Product` need not say: that every element of `a` and of `c` exists.
struct ProductDefaults {
  static constexpr int GAP_DEPTH = 1;

  DEVICE bool a_inside(const Outer&, const Depth&) const { return true; }
  DEVICE bool c_inside(Index, Index) const { return true; }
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
