// The launch parameters. src/catalog/params.rs mirrors them, and the build compares every offset.
#pragma once
#include "variant.cuh"

enum ElementType : int { FP32, BF16, FP16, UE8M0, UE8M0X4, E4M3, E2M1, INT32, INT64, REPACKED_E2M1 };

// A stack of matrices. Strides are in bytes, and 0 broadcasts.
struct View {
    char* base;
    i64 batch_stride, row_stride, column_stride;
    i64 stride_of_32_rows;  // given, so that no loop multiplies
    ElementType dtype;
    int row_shift;  // scales: log2 of the data rows that share a row here

    DEVICE char* row(int batch, int index) const { return base + batch * batch_stride + index * row_stride; }
};

// Callers' indices have 32 or 64 bits. One that does not fit must stay out of range, and not wrap round into it.
DEVICE int load_index(bool is_long, const char* from) {
    return is_long ? saturated(*(const i64*)from) : *(const int*)from;
}
DEVICE int load_index(const View& view, int row, int column) {
    return load_index(view.dtype == INT64, view.row(0, row) + column * view.column_stride);
}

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
// Those pieces of work are walked batch by batch, raster group by raster group, and down each column of a raster group.
// Every other raster group takes its columns backwards, to start on the weights that are still in L2.
struct Tiling {
    int m, n, k, k_blocks;
    Usually<int, 1, VARIANT == SPLIT_DENSE> cluster_rows, cluster_columns;
    Usually<int, 1, SPECIALIZED && VARIANT != SPLIT_DENSE> splits;
    Usually<int, 1, VARIANT == SPLIT_DENSE> sharing_blocks;  // that load for each other: 2 with multicast, else 1
    int split_blocks, longer_splits;                         // the first `longer_splits` runs have one block more
    u32 split_reciprocal, work, full_raster_groups, last_column;
    // In a sum over batches, the K blocks of them all; `k_blocks` is then those of a partial sum.
    UsuallyZero summed_blocks;
    Divisor blocks_in_batch, per_batch, per_raster_group, raster_height, last_raster_height, clusters;

    DEVICE bool is_split() const { return VARIANT == SPLIT_DENSE || splits > 1; }
};

enum GroupKind : int { UNGROUPED, ROW_IDS, ENDS, OFFSETS, COUNTS, SIZES };

// In place of its kind, a layout may be a short list: of segments, each as four words with a group, a first row and
// rows; or of one token's choices, as ids, each of which has a row.
enum Listing : int { UNLISTED, SEGMENTS, CHOICES };

// Which dead rows are zeroed: none, those that share an aligned block with a live one, or with ids all of them.
enum Padding : int { KEPT, ZEROED, ALL_ZEROED };

// Which rows belong to which matrix of B, or which part of K to which matrix of D.
struct Groups {
    const char* layout;
    i64 stride;
    Usually<GroupKind, UNGROUPED, KNOWN_DENSE> kind;
    int count;
    Usually<int, 0, KNOWN_DENSE> zero_padding;
    Divisor alignment;
    Listing listing;
    int listed;         // the length of such a list, up to 32
    int written_early;  // the kernel that wrote it has ended before this one starts
    int is_long;        // its integers have 64 bits
};

// How a wide kernel without a split stores: by any strides; by TMA during the math; or by TMA after it.
enum StoreKind : int { BY_QUADS, OVERLAPPED, STAGED };

// Columns of D and C that the product skips: `width` of them, `right` columns before the end of each period.
struct Gaps {
    UsuallyZero width;
    int right;
    Divisor period;

    DEVICE int place(int column) const { return width ? column + period.quotient(column + right) * width : column; }
};

struct Epilogue {
    Usually<int, 1> plain;  // 16-bit output with aligned rows, no gaps, and nothing to add
    Usually<StoreKind, VARIANT == SPLIT_DENSE ? BY_QUADS : OVERLAPPED> store;
    int* signal;  // null, or a counter for each 64 rows of each batch
    Gaps gaps;
    int vector;  // four neighbouring columns are one aligned access in D, C and the bias
    UsuallyZero
        adds_early;   // in a wide split: the first block adds C and the bias to its share, and the stores are plain
    int adds_to_d;    // C is D, and is left to TMA's FP32 reduction
    int batch_mask;   // all ones if D's tensor map has a batch axis, else 0
    View d, c, bias;  // an absent view has a null base

    DEVICE ElementType type() const { return SPECIALIZED ? BF16 : d.dtype; }
};

// Of an operand's tensor maps.
struct Boxes {
    int rows;                // a tile's height, or half of it where two blocks may share the operand
    int short_rows;          // the height of the short box; 0 if there is none
    UsuallyZero transposed;  // a box is then a chunk of 64 x 64
    int batched;             // the maps have a batch axis
};

// A pipeline's run-time shape. Offsets are into dynamic shared memory.
struct Pipeline {
    u32 token_policy, weight_policy, output_policy;  // L2 cache hints
    int stages, ring_offset, scratch_offset;
    int slab_bytes;    // of the scratch, for each warp of a wide kernel
    int early_blocks;  // K blocks of constant weights loaded before the prior kernel ends
    int prefetch_end;  // those after them, up to this one, are pulled into L2 meanwhile
    UsuallyZero prefetches_c;
    int late_trigger;  // the next kernel may start once the last load is issued, not at once
    Boxes a, b;
    int scale_quads;  // the scales of single rows lie side by side, aligned to 16 bytes
};

// Of a mixed-input kernel, whose own warps put the tokens into its stages. If A is not in the format's type, they
// quantise it.
struct Mixed {
    View sources;  // absent, or each row's token
    int tokens;    // that exist
    int power_of_two;
    int scale_unit;  // this many UE8M0 scales of FP4 weights are one aligned load; 0 if they are read one by one
};

// What follows an expert's gate and up product. The hidden values go to D.
struct Activation {
    View scales, row_weights;  // each may be absent
    float limit, alpha, beta;
    int width, scale_block, power_of_two;
    int vector;   // four neighbouring hidden values are one aligned store
    int apart;    // a tile's gate rows and its up rows are two runs; else they take turns in one
    Divisor run;  // gate and up rows take turns in runs of this many
};

// The run-time shape of a portable kernel's stages.
struct Portable {
    int stage_bytes;
    int token_parts;    // the scales of one token in a K block
    int simple_scales;  // both operands have one in FP32
};

struct Params {
    Pipeline pipeline;
    Tiling tiling;
    Groups groups;
    View a_scales, b_scales;
    Epilogue epilogue;
    Groups k_groups;         // with E4M3, its layout is the table of runs that staging/restage.cuh writes
    const char* group_maps;  // with E4M3 groups along K: the InputMaps of each
    View a, b;
    Mixed mixed;
    Activation activation;
    Portable portable;
};

// Of the kernels that use no wgmma and are no product.
constexpr int AUXILIARY_THREADS = 256;
