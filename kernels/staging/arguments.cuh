// The parameters of the kernels that run before or after a product, on its workspace.
#pragma once
#include "params.cuh"

// Whether each group along K starts a column of scales of its own, or the scales' blocks are counted from column 0.
// EITHER is for scales whose shape fits both. A group that the two would read differently then gets none.
enum ScaleLayout : int { BY_GROUPS, ON_GRID, EITHER };

struct KGroups {
    Groups groups;
    int k, scale_columns;
    ScaleLayout scale_layout;
};

// Its tiles of 128 x 128 are numbered by batch, K block and row, and dealt to `blocks` blocks.
struct RestagedOperand {
    View from, to;
    int rows, by_groups;  // `by_groups`: each group is a row-major matrix of its own
    u32 work, blocks;
    Divisor row_tiles;
};

struct Restage {
    RestagedOperand a, b;
    char* group_maps;  // null, or room for the InputMaps of each group
    int2* runs;        // for each group, its first column of scales and how many it has
    KGroups along_k;
    Divisor k_blocks;
};

struct PartialSums {
    Epilogue epilogue;
    View partials;
    int parts, n;
    u32 quads;
    Divisor quads_in_row;
};
