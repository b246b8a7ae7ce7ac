// A block's place in its cluster, whose tiles are WEIGHT_SHARERS rows by INPUT_SHARERS columns.
//
// Expects
//   INPUT_SHARERS, WEIGHT_SHARERS         the blocks that have the same tile of each factor
#pragma once

#include "common/types.cuh"

DEVICE int row_in_cluster() { return blockIdx.x % WEIGHT_SHARERS; }
DEVICE int column_in_cluster() { return blockIdx.x / WEIGHT_SHARERS % INPUT_SHARERS; }

// As masks, for a multicast.
DEVICE u16 blocks_of_column() {
  return ((1 << WEIGHT_SHARERS) - 1) << column_in_cluster() * WEIGHT_SHARERS;
}

DEVICE u16 blocks_of_row() {
  return ((1 << CLUSTER) - 1) / ((1 << WEIGHT_SHARERS) - 1) << row_in_cluster();
}
