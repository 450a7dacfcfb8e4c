// The launch parameters. src/catalog/params.rs mirrors them, and the build compares every offset.
#pragma once
#include "base.cuh"

enum ElementType : int { FP32, BF16, FP16, UE8M0, UE8M0X4, E4M3, E2M1, INT32 };

// A stack of matrices. Strides are in bytes, and 0 broadcasts.
struct View {
    char* base;
    i64 batch_stride, row_stride, column_stride;
    i64 stride_of_32_rows;  // given, so that no loop multiplies
    ElementType dtype;
    int row_shift;  // scales: log2 of the data rows that share a row here

    DEVICE char* row(int batch, int index) const { return base + batch * batch_stride + index * row_stride; }
};

// Division by multiplication, for dividends below 2^31. A real division costs a short kernel a tenth of a microsecond.
struct Divisor {
    u32 value, multiplier, shift;

    DEVICE u32 quotient(u32 dividend) const { return (u32(u64(dividend) * multiplier >> 32) + dividend) >> shift; }
    // Returns the quotient, and leaves the remainder.
    DEVICE u32 take_from(u32& dividend) const {
        const u32 whole = quotient(dividend);
        dividend -= whole * value;
        return whole;
    }
};

// How the output is cut up. A cluster takes cluster_rows x cluster_columns tiles, or one tile in `splits` runs of K.
// Those pieces of work are walked batch by batch, band by band, and down each column of a band. Every other band
// takes its columns backwards, to start on the weights that are still in L2.
struct Tiling {
    int m, n, k, k_blocks;
    int cluster_rows, cluster_columns, splits;
    int sharing_blocks;               // that load for each other: 2 with multicast, else 1
    int split_blocks, longer_splits;  // the first `longer_splits` runs have one block more
    u32 split_reciprocal, work, full_bands, last_column;
    Divisor per_batch, per_band, band_height, last_band_height, clusters;
};

enum GroupKind : int { UNGROUPED, ROW_IDS, ENDS, OFFSETS, COUNTS };

// Which rows belong to which matrix of B.
struct Groups {
    const char* layout;  // 32-bit integers
    i64 stride;
    GroupKind kind;
    int count, zero_padding;
    Divisor alignment;
};

struct Epilogue {
    int plain;        // 16-bit output with aligned rows, and nothing to add
    int tma_store;    // plain, and the kernel stores whole slabs
    View d, c, bias;  // an absent view has a null base
    int vector;       // four neighbouring columns are one aligned access in all three
};

// Of an operand's tensor maps.
struct Boxes {
    int rows;        // a tile's height, or half of it where two blocks may share the operand
    int short_rows;  // the height of the short box; 0 if there is none
    int batched;     // the maps have a batch axis
};

// The Hopper pipeline's run-time shape. Offsets are into dynamic shared memory.
struct Staging {
    u64 token_policy, weight_policy, output_policy;  // L2 cache hints
    int stages, ring_offset, scratch_offset;
    int early_blocks;  // K blocks of constant weights loaded before the prior kernel ends
    int prefetch_end;  // those after them, up to this one, are pulled into L2 meanwhile
    int late_trigger;  // the next kernel may start once the last load is issued, not at once
    Boxes a, b;
    int token_scale_quads;  // the tokens' scales lie side by side along M, aligned to 16 bytes
};

struct Params {
    Staging staging;
    Tiling tiling;
    Groups groups;
    View a, b, a_scales, b_scales;
    Epilogue epilogue;
};

constexpr int CAST_THREADS = 256;

// Of the kernels in quantize/. Each says what its pieces of work are; they are numbered by batch, row and place in row.
struct Cast {
    View values, data, scales;
    int rows, columns;
    Divisor block_rows, block_columns, per_batch, per_row;
    u32 work;
    int power_of_two, vector, tile_columns, row_threads_log2;
};
