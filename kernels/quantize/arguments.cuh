// The parameters of the casts.
#pragma once
#include "params.cuh"

// Each kernel says what its pieces of work are; they are numbered by batch, row and place in row.
struct Cast {
    View values, data, scales;
    int rows, columns;
    Divisor block_rows, block_columns, per_batch, per_row;
    u32 work;
    int power_of_two, vector, tile_columns, row_threads_log2;
    float least_magnitude;  // that a block is taken to have
    int scale_by_reciprocal;
};
