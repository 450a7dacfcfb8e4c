// A weight-only kernel's tile and shared memory. src/arch/sm90/weight_only/kernels.rs sizes it.
//
//   barriers and tile queue | a decoder's table | any second warpgroup's sums |
//   stages of tokens | panels of weights | scratch for the epilogue
//
// A panel has a K block of the tile's weights as memory holds them, and then a word for each scale and zero point: the
// aligned word around it. The tokens of a K block take several stages where they are many.
#pragma once
#include "formats/codes.cuh"
#include "formats/gguf.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/weight_rows.cuh"

template <class Type, bool IS_GGUF = Type::IS_GGUF>
struct PanelRow {
    static constexpr int ELEMENTS = 8 * BLOCK_K / Type::BITS, BYTES = BLOCK_K, ALIGNMENT = 16;
    static constexpr int SCALES = ELEMENTS / Type::RUN, ZERO_POINT_BYTES = Type::HAS_ZERO_POINTS ? 4 : 0;
    static DEVICE int bytes_of(int values) { return values * Type::BITS / 8; }
};

template <class Type>
struct PanelRow<Type, true> {
    static constexpr int ELEMENTS = Type::BYTES > Type::VALUES ? 128 : 256,
                         BYTES = ELEMENTS / Type::VALUES * Type::BYTES;
    static constexpr int ALIGNMENT = common_divisor(Type::BYTES, 16), SCALES = 0, ZERO_POINT_BYTES = 0;
    static DEVICE int bytes_of(int values) { return values / Type::VALUES * Type::BYTES; }
};

// A step is 16 of K, and a chunk is four steps. In a tile of 64 columns, two warpgroups take the K blocks in turn.
template <class Type_, int ROWS_, int COLUMNS_, bool GATED_>
struct WeightOnlyShape {
    using Type = Type_;
    using Row = PanelRow<Type>;
    using Format = DecodedWeights<Row::ELEMENTS>;
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, CONSUMER_WARPS = COLUMNS / 16, WEIGHT_WARPS = 2,
                         K_WAYS = COLUMNS == 64 ? 2 : 1;
    static constexpr bool GATED = GATED_;
    static constexpr int CHUNKS = Format::TOKEN_BLOCKS, STAGE_CHUNKS = ROWS <= 32 ? CHUNKS : ROWS <= 64 ? 2 : 1;
    static constexpr int CHUNK_BYTES = ROWS * BLOCK_K, STAGE_BYTES = STAGE_CHUNKS * CHUNK_BYTES;
    // TMA swizzles rows of 128 bytes. Any other row keeps its place among 16 bytes, and an odd number of those puts
    // eight rows in different banks.
    static constexpr bool BY_TMA = Row::ALIGNMENT == 16, HAS_COPIES = !BY_TMA || !Type::IS_GGUF;
    static constexpr int QUADS = (Row::BYTES + 31 - Row::ALIGNMENT) / 16,
                         PITCH = Type::IS_GGUF ? (QUADS | 1) * 16 : BLOCK_K;
    static_assert(!BY_TMA || PITCH == Row::BYTES);
    static constexpr int SCALES = COLUMNS * PITCH, ZERO_POINTS = SCALES + COLUMNS * Row::SCALES * 4;
    static constexpr int PANEL_BYTES = round_up(ZERO_POINTS + COLUMNS * Row::ZERO_POINT_BYTES, 1024);
    static constexpr int TABLE = control::BYTES, SECOND_SUMS = 2048,
                         RINGS = SECOND_SUMS + (K_WAYS - 1) * ROWS * COLUMNS * 4, MOST_STAGES = control::MAX_STAGES / 2;
};

// Plain loads from it keep their order against the barriers, and are otherwise the compiler's to share and to move.
DEVICE u8* shared_bytes() {
    extern __shared__ __align__(1024) u8 dynamic_shared[];
    return dynamic_shared;
}

// One warp's place in either ring.
struct WeightOnlyRing {
    const int first_barrier, stages, offset, bytes;
    int stage = 0;
    u32 parity = 0;

    template <class Shape>
    static DEVICE WeightOnlyRing of_weights(const WeightOnlyParams& params) {
        return {0, params.product.pipeline.stages, params.panel_offset, Shape::PANEL_BYTES};
    }
    template <class Shape>
    static DEVICE WeightOnlyRing of_tokens(const WeightOnlyParams& params) {
        return {Shape::MOST_STAGES, params.token_stages, params.product.pipeline.ring_offset, Shape::STAGE_BYTES};
    }

    DEVICE u32 full() const { return shared_base() + control::STAGE_FULL + 8 * (first_barrier + stage); }
    DEVICE u32 empty() const { return shared_base() + control::STAGE_EMPTY + 8 * (first_barrier + stage); }
    DEVICE int start() const { return offset + stage * bytes; }
    DEVICE void wait_until_full() const { barrier_wait(full(), parity); }
    DEVICE void wait_until_empty() const { barrier_wait(empty(), parity ^ 1); }
    DEVICE void advance() {
        if (++stage == stages) stage = 0, parity ^= 1;
    }
};

// The tensor behind a column of the tile, and the column's row in it.
template <class Shape>
struct WeightSource {
    const StoredWeights& weights;
    int row, live;  // rows from that one on

    DEVICE WeightSource(const WeightOnlyParams& params, const Tile& tile, int column)
        : weights(params.weights[WeightRows<Shape>::is_in_up_tensor(params.product, column)]) {
        const WeightRows<Shape> rows(params.product, tile);
        row = rows.in_tensor(params.product, column);
        live = (column < rows.HALF ? rows.live[0] : rows.live[1]) - column % rows.HALF;
    }

    // Along K, of the scales of the run with this number in a K block. Past K it is the last.
    DEVICE int block_of(const Params& params, int k_block, int run) const {
        constexpr int RUN = Shape::Row::ELEMENTS / Shape::Row::SCALES;
        return weights.block_k.quotient(smaller(k_block * Shape::Row::ELEMENTS + run * RUN, params.tiling.k - 1));
    }
};
