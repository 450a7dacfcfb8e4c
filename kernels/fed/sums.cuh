// How a fed kernel's warpgroup adds a stage to its sums, in each format. It has SLABS slabs of 64 rows of weights, and
// multiplies them by the first WIDTH tokens.
#pragma once
#include "fed/shape.cuh"
#include "format/fp4.cuh"
#include "format/scales.cuh"
#include "hopper/halves.cuh"

// The scales of a thread's two tokens in each fragment of a product.
template <int N>
struct TokenScales {
    float2 pairs[N / 8];

    DEVICE void read(u32 from) {
        from += lane_index() % 4 * 2 * sizeof(float);
        pin<1>(&from);  // or each fragment's address takes a register
#pragma unroll
        for (int i = 0; i < N / 8; ++i) pairs[i] = load_shared2(from + 8 * i * sizeof(float));
    }

    // `upper` and `lower` are the scales of its two rows of weights.
    DEVICE void add_scaled(float* sums, const float* product, float upper, float lower) const {
#pragma unroll
        for (int i = 0; i < N / 8; ++i, sums += 4, product += 4) {
            const float scales[4] = {pairs[i].x * upper, pairs[i].y * upper, pairs[i].x * lower, pairs[i].y * lower};
#pragma unroll
            for (int j = 0; j < 4; ++j) sums[j] = fmaf(product[j], scales[j], sums[j]);
            pin<4>(sums);
        }
    }
};

// With LOOKS_AHEAD, it expands the next FP4 weights while the tensor cores work.
template <class Shape, int SLABS, bool LOOKS_AHEAD>
struct FedSums {
    using Format = typename Shape::Format;
    static constexpr int VALUES = Shape::ROWS / 2, SLAB_BYTES = 64 * BLOCK_K;
    // Beside this many sums, the registers hold only part of a product.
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
        constexpr int FIRST = CROWDED && 2 * WIDTH > Shape::ROWS ? round_up(WIDTH / 2, 8) : WIDTH;
#pragma unroll
        for (int part = 0; part < Format::PARTS; ++part) {
            add_e4m3_piece<0, FIRST>(stage, scales, part);
            if constexpr (FIRST < WIDTH) add_e4m3_piece<FIRST, WIDTH - FIRST>(stage, scales, part);
        }
    }

    // For N tokens from the FIRST.
    template <int FIRST, int N>
    DEVICE void add_e4m3_piece(u32 stage, u32 scales, int part) {
        constexpr int PART_K = BLOCK_K / Format::PARTS;
        const int along_k = part * PART_K / DESCRIPTOR_UNIT;
        TokenScales<N> tokens;
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
            float product[N / 2];
            start_e4m3_product<N, PART_K>(product, slab_descriptor(stage, slab) + along_k,
                                          descriptor_start(stage) + FIRST * ROW_UNITS + along_k);
            const int run = part * Shape::SCALE_RUNS + first_column(slab) / Shape::SCALE_RUN;
            const float scale = load_shared(scales + Shape::WEIGHT_SCALES + run * sizeof(float));
            if (slab == 0) tokens.read(scales + (part * Shape::ROWS + FIRST) * sizeof(float));
            finish_product<N>(product);
            tokens.add_scaled(values[slab] + FIRST / 2, product, scale, scale);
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

    // A thread's part of 128 weights in each of a slab's rows. Lane c of a quad has the c-th 32 of them.
    struct Expanded {
        u32 codes[16];
        float scales[2];
    };

    DEVICE void expand(Expanded& to, u32 stage, int slab, int block, int lower, const Fp4Tables& tables) const {
        const u32 own = swizzled_chunk(own_column(0, 0), lane_index() % 4) ^ block * 64;
        const int4 codes = load_shared_words(stage + own + Shape::A_BYTES + slab * SLAB_BYTES + lower * 8 * BLOCK_K);
        const int words[4] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) tables.expand(words[i], to.codes[4 * i + lower], to.codes[4 * i + lower + 2]);
    }

    // With HAS_ROOM in the registers, the tokens' scales are read during the product.
    template <int WIDTH, bool HAS_ROOM, class Meanwhile>
    DEVICE void add_expanded(u32 stage, u32 scales, int slab, int block, int part, Expanded& weights, Meanwhile meanwhile) {
        float product[WIDTH / 2];
        TokenScales<WIDTH> tokens;
        start_e4m3_product<WIDTH>(product, weights.codes, descriptor_start(stage + block * Shape::TOKEN_BLOCK_BYTES));
        meanwhile();
        if (!HAS_ROOM) finish_product<WIDTH>(product);
        tokens.read(scales + part * Shape::ROWS * sizeof(float));
        if (HAS_ROOM) finish_product<WIDTH>(product);
        tokens.add_scaled(values[slab], product, weights.scales[0], weights.scales[1]);
    }

    template <int WIDTH>
    DEVICE void add_folded(u32 stage, u32 scales) {
        Expanded weights[2 * SLABS];
        const auto prepare = [&](int i) {
#pragma unroll
            for (int lower = 0; lower < 2; ++lower) {
                const FoldedScales folded = read_folded(scales, i / 2, lower, i % 2);
                expand(weights[i], stage, i / 2, i % 2, lower, own_tables(folded));
                weights[i].scales[lower] = folded.scale;
            }
        };
#pragma unroll
        for (int i = 0; i < 2 * SLABS; ++i) {
            if (i == 0 || !LOOKS_AHEAD) prepare(i);
            add_expanded<WIDTH, true>(stage, scales, i / 2, i % 2, i % 2, weights[i], [&] {
                if (LOOKS_AHEAD && i + 1 < 2 * SLABS) prepare(i + 1), work_out_by_now<16>(weights[i + 1].codes);
            });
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
                Expanded weights;
#pragma unroll
                for (int lower = 0; lower < 2; ++lower) {
                    FoldedScales folded = read_folded(scales, slab, lower, quarter / 4);
                    const bool fits = folded.downs != FoldedScales::UNFIT;
                    if (!fits) folded = {FOLDED_TOP * 0x01010101, unfolded_scale(tile, slab, lower, 8 * k + quarter)};
                    __syncwarp();
                    const bool takes_part = quarter % 4 == (fits && Format::PARTS == 2 ? 0 : lane_index() % 4);
                    expand(weights, stage, slab, quarter / 4, lower, takes_part ? own_tables(folded) : Fp4Tables{});
                    weights.scales[lower] = folded.scale;
                }
                add_expanded<WIDTH, WIDTH <= 64>(stage, scales, slab, quarter / 4, quarter * Format::PARTS / 8, weights, [] {});
            }
        }
    }

    DEVICE float unfolded_scale(const Tile& tile, int slab, int lower, int index) const {
        const int column = first_column(slab) + spread_row(lane_index_afresh() / 4) + 8 * lower;
        const Params& p = afresh(params);
        const int row = WeightRows<Shape>(p, tile).existing(p, column);
        return load_scale(p.b_scales, tile.group, row, smaller(index, (p.tiling.k - 1) / 32));
    }
};
