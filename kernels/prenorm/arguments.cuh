// The parameters of the thin TF32 product.
#pragma once
#include "params.cuh"

// A cluster's pieces of work are numbered by tile of rows, tile of columns and split.
struct Prenorm {
    View a, b, d, squares;  // the outputs' batches are the splits
    int m, n, k;
    int split_blocks, longer_splits;  // in blocks of 64; the first `longer_splits` runs have one more
    int row_groups;                   // of 64 rows in a tile; they share B through L1
    int cluster;
    u32 work;
    Divisor splits, column_tiles;
};
