// How a fed kernel's warpgroup adds a stage to its sums, in each format. It has SLABS slabs of 64 rows of weights, and
// multiplies them by the first WIDTH tokens.
#pragma once
#include "fed/shape.cuh"
#include "format/fp4.cuh"
#include "format/scales.cuh"
#include "hopper/halves.cuh"

template <class Shape, int SLABS>
struct FedSums {
    using Format = typename Shape::Format;
    static constexpr int VALUES = Shape::ROWS / 2, SLAB_BYTES = 64 * BLOCK_K;
    // Beside this many sums, the registers hold only part of a product, and few scales.
    static constexpr bool CROWDED = SLABS * VALUES >= 128;

    const Params& params;
    const int warp;
    float values[SLABS][VALUES];

    // The tile's column for row 0 of this warp's fragments of a slab.
    DEVICE int first_column(int slab) const { return (warp / 4 * SLABS + slab) * 64 + warp % 4 * 16; }

    template <int WIDTH>
    DEVICE void add(const StageRing<Shape>& ring, const Tile& tile, int k) {
        if constexpr (!Format::SCALED)
            add_halves<WIDTH>(ring.operands());
        else if constexpr (!Format::FP4)
            add_e4m3<WIDTH>(ring.operands(), ring.scales());
        else if (Format::PARTS == 2 && !uniform(__float_as_int(load_shared(ring.scales() + Shape::ANY_UNFIT))))
            add_folded<WIDTH>(ring.operands(), ring.scales());
        else
            add_by_quarters<WIDTH>(ring.operands(), ring.scales(), tile, k);
    }

    template <int WIDTH>
    DEVICE void finish() {
        if constexpr (!Format::FP4) return;
        const int lane = lane_index_afresh(), from = 4 * quad_of_spread_row(lane / 4) + lane % 4;
#pragma unroll
        for (int i = 0; i < SLABS * WIDTH / 2; ++i) {
            float& value = values[i / (WIDTH / 2)][i % (WIDTH / 2)];
            value = __shfl_sync(ALL_LANES, value, from);
        }
    }

   private:
    DEVICE u32 slab_descriptor(u32 stage, int slab) const {
        return descriptor_start(stage + Shape::A_BYTES + (warp / 4 * SLABS + slab) * SLAB_BYTES);
    }

    template <int WIDTH>
    DEVICE void add_halves(u32 stage) {
        const HalfProduct product(params, params.staging.b, {});
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
            product.start<WIDTH>(values[slab], slab_descriptor(stage, slab), descriptor_start(stage), true);
            finish_product<WIDTH>(values[slab]);
        }
    }

    template <int WIDTH>
    DEVICE void add_e4m3(u32 stage, u32 scales) {
        constexpr int PART_K = BLOCK_K / Format::PARTS;
#pragma unroll
        for (int i = 0; i < SLABS * Format::PARTS; ++i) {
            const int slab = i / Format::PARTS, part = i % Format::PARTS, along_k = part * PART_K / DESCRIPTOR_UNIT;
            const int run = part * Shape::SCALE_RUNS + first_column(slab) / Shape::SCALE_RUN;
            const float scale = load_shared(scales + Shape::WEIGHT_SCALES + run * sizeof(float));
            add_scaled<WIDTH>(values[slab], token_scales(scales, part), {scale, scale},
                              [&]<int N>(float* d, int first) {
                                  start_e4m3_product<N, PART_K>(d, slab_descriptor(stage, slab) + along_k,
                                                                descriptor_start(stage) + first * ROW_UNITS + along_k);
                              });
        }
    }

    // With FP4, a thread's two rows are spread ones until `finish`.
    DEVICE int own_column(int slab, int lower) const {
        return first_column(slab) + spread_row(lane_index() / 4) + 8 * lower;
    }

    DEVICE FoldedScales read_folded(u32 scales, int slab, int lower, int block) const {
        const float2 pair = load_shared2(scales + Shape::WEIGHT_SCALES + 16 * own_column(slab, lower) + 8 * block);
        return {__float_as_uint(pair.x), pair.y};
    }
    static DEVICE Fp4Tables own_tables(FoldedScales folded) {
        return Fp4Tables::lowered_by(permute_bytes(folded.downs, 0, 0x4440 + lane_index() % 4));
    }

    // Lane c of a quad has the c-th 32 of the block's 128 weights.
    template <int WIDTH>
    DEVICE void add_expanded(u32 stage, int slab, int block, const Fp4Tables (&tables)[2], u32 scales, float2 rows) {
        u32 a[16];
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
            const u32 own = swizzled_chunk(own_column(0, 0), lane_index() % 4) ^ block * 64;
            const int4 codes =
                load_shared_words(stage + own + Shape::A_BYTES + slab * SLAB_BYTES + lower * 8 * BLOCK_K);
            const int words[4] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
            for (int i = 0; i < 4; ++i) tables[lower].expand(words[i], a[4 * i + lower], a[4 * i + lower + 2]);
        }
        const u32 tokens = descriptor_start(stage + block * Shape::TOKEN_BLOCK_BYTES);
        add_scaled<WIDTH>(values[slab], scales, rows,
                          [&]<int N>(float* d, int first) { start_e4m3_product<N>(d, a, tokens + first * ROW_UNITS); });
    }

    template <int WIDTH>
    DEVICE void add_folded(u32 stage, u32 scales) {
#pragma unroll
        for (int i = 0; i < 2 * SLABS; ++i) {
            const int slab = i / 2, block = i % 2;
            const FoldedScales upper = read_folded(scales, slab, 0, block), lower = read_folded(scales, slab, 1, block);
            add_expanded<WIDTH>(stage, slab, block, {own_tables(upper), own_tables(lower)}, token_scales(scales, block),
                                {upper.scale, lower.scale});
        }
    }

    // Multiplies each 32 weights of a block apart, with zeros for the rest. A row that fits still goes all at once if
    // the tokens' scales allow, so that its bits do not depend on the other rows.
    template <int WIDTH>
    DEVICE void add_by_quarters(u32 stage, u32 scales, const Tile& tile, int k) {
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
#pragma unroll 1
            for (int quarter = 0; quarter < 8; ++quarter) {
                Fp4Tables tables[2];
                float rows[2];
#pragma unroll
                for (int lower = 0; lower < 2; ++lower) {
                    FoldedScales folded = read_folded(scales, slab, lower, quarter / 4);
                    const bool fits = folded.downs != FoldedScales::UNFIT;
                    if (!fits) folded = {FOLDED_TOP * 0x01010101, unfolded_scale(tile, slab, lower, 8 * k + quarter)};
                    __syncwarp();
                    if (quarter % 4 == (fits && Format::PARTS == 2 ? 0 : lane_index() % 4))
                        tables[lower] = own_tables(folded);
                    rows[lower] = folded.scale;
                }
                add_expanded<WIDTH>(stage, slab, quarter / 4, tables, token_scales(scales, quarter * Format::PARTS / 8),
                                    {rows[0], rows[1]});
            }
        }
    }

    DEVICE float unfolded_scale(const Tile& tile, int slab, int lower, int index) const {
        const int column = first_column(slab) + spread_row(lane_index_afresh() / 4) + 8 * lower;
        const Params& p = afresh(params);
        const int row = WeightRows<Shape>(p, tile).existing(p, column);
        return load_scale(p.b_scales, tile.group, row, smaller(index, (p.tiling.k - 1) / 32));
    }

    static DEVICE u32 token_scales(u32 scales, int part) {
        return scales + (part * Shape::ROWS + lane_index() % 4 * 2) * sizeof(float);
    }

    // start<N>(d, first) starts the product for N tokens from that one. `rows` are the scales of the thread's two rows.
    template <int WIDTH, class Start>
    static DEVICE void add_scaled(float* sums, u32 token_scales, float2 rows, Start start) {
        constexpr int FIRST = CROWDED && 2 * WIDTH > Shape::ROWS ? round_up(WIDTH / 2, 8) : WIDTH;
        add_piece<0, FIRST>(sums, token_scales, rows, start);
        if constexpr (FIRST < WIDTH) add_piece<FIRST, WIDTH - FIRST>(sums, token_scales, rows, start);
    }

    template <int FIRST, int N, class Start>
    static DEVICE void add_piece(float* sums, u32 token_scales, float2 rows, Start start) {
        constexpr int FRAGMENTS = N / 8, EARLY = CROWDED ? 4 : 8;
        float product[N / 2];
        float2 pairs[FRAGMENTS];
        const auto read = [&](int i) { pairs[i] = load_shared2(token_scales + (FIRST + 8 * i) * sizeof(float)); };
        start.template operator()<N>(product, FIRST);
#pragma unroll
        for (int i = 0; i < FRAGMENTS && i < EARLY; ++i) read(i);
        finish_product<N>(product);
#pragma unroll
        for (int i = 0; i < FRAGMENTS; ++i) {
            const float scales[4] = {pairs[i].x * rows.x, pairs[i].y * rows.x, pairs[i].x * rows.y,
                                     pairs[i].y * rows.y};
            if (i + EARLY < FRAGMENTS) read(i + EARLY);
            float* own = sums + FIRST / 2 + 4 * i;
#pragma unroll
            for (int j = 0; j < 4; ++j) own[j] = fmaf(product[4 * i + j], scales[j], own[j]);
            pin<4>(own);
        }
    }
};
