// The accumulator for FP4 weights, which each thread expands into wgmma's registers. It can take a row's 128 in two
// orders.
//
// In the natural one it has 8 of each 32, and needs a table for each. Where few tokens share that cost, lane c of a
// quad has all of the c-th 32 instead, and the producers reorder the tokens to match. Its two rows are then spread
// ones.
#pragma once
#include "formats/fp4.cuh"
#include "formats/scales.cuh"
#include "sm90/mixed/accumulator.cuh"

template <class Shape>
struct Fp4Accumulator : SlabAccumulator<Shape> {
    using Base = SlabAccumulator<Shape>;
    using Base::first_column, Base::params, Base::SLAB_BYTES, Base::SLABS, Base::values;
    static constexpr int PARTS = Shape::Format::PARTS;
    static constexpr bool REORDERS = Shape::REORDERS;

    template <int WIDTH>
    DEVICE void add(u32 stage, u32 scales, const Tile& tile, int k) {
        const float word = load_shared(scales + Shape::FOLDING);
        // Ahead of the branch, so that their latencies overlap.
        const Loaded first = load(stage, scales, 0, 0, is_repacked());
        const int folding = uniform(__float_as_int(word));
        if (PARTS > 2 || Shape::EXPANDS_AHEAD || folding > (REORDERS ? FOR_EACH_ROW : FOR_ALL_ROWS))
            add_by_quarters<WIDTH>(stage, scales, tile, k);
        else if (is_repacked())
            add_folded<WIDTH, true>(stage, scales, first);
        else
            add_folded<WIDTH, false>(stage, scales, first);
    }

    // Takes stages from the ring, the first of them full, until one does not fold. It returns how many.
    template <int WIDTH>
    DEVICE int add_while_folded(StageRing<Shape>& ring, int most) {
        if (!is_folded(ring.scales())) return 0;
        return is_repacked() ? add_ahead<WIDTH, true>(ring, most) : add_ahead<WIDTH, false>(ring, most);
    }

    template <int WIDTH>
    DEVICE void finish() {
        if constexpr (!REORDERS) return;
        const int lane = rematerialized_lane(), from = 4 * quad_of_spread_row(lane / 4) + lane % 4;
#pragma unroll
        for (int i = 0; i < SLABS * WIDTH / 2; ++i) {
            float& value = values[i / (WIDTH / 2)][i % (WIDTH / 2)];
            value = __shfl_sync(ALL_LANES, value, from);
        }
    }

   private:
    // A thread's part of a block of 128 in a slab: of its upper row and its lower one.
    struct Loaded {
        FoldedScales folded[2];
        int4 words[2];  // unless the order is natural and the weights are plain
    };

    DEVICE bool is_repacked() const { return params.b.dtype == REPACKED_E2M1; }

    DEVICE int own_column(int slab, int lower, int lane = lane_index()) const {
        return first_column(slab) + (REORDERS ? spread_row(lane / 4) : lane / 4) + 8 * lower;
    }

    // Of the 16 bytes with this number in the thread's row.
    DEVICE u32 chunk_address(u32 stage, int slab, int lower, int chunk) const {
        const u32 own =
            swizzled_chunk(own_column(0, 0), REORDERS ? lane_index() % 4 : 0) + (REORDERS ? 0 : lane_index() % 4 * 2);
        return stage + (own ^ 16 * chunk) + Shape::A_BYTES + slab * SLAB_BYTES + lower * 8 * BLOCK_K;
    }

    DEVICE Loaded load(u32 stage, u32 scales, int slab, int block, bool repacked) const {
        Loaded found = {};
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
            const u32 own =
                scales + Shape::WEIGHT_SCALES + 16 * own_column(0, 0) + 16 * (64 * slab + 8 * lower) + 8 * block;
            const float2 pair = load_shared2(own);
            found.folded[lower] = {__float_as_uint(pair.x), pair.y};
            if (REORDERS) {
                found.words[lower] = load_shared_words(chunk_address(stage, slab, lower, 4 * block));
            } else if (repacked) {
                const u32 row = swizzled_chunk(first_column(0) + lane_index() % 8, lane_index() / 8) ^ 64 * block;
                found.words[lower] =
                    load_matrices(stage + row + Shape::A_BYTES + slab * SLAB_BYTES + lower * 8 * BLOCK_K);
            }
        }
        return found;
    }

    static DEVICE Fp4Tables tables_of(u32 downs, int quarter) {
        return Fp4Tables::lowered_by(permute_bytes(downs, 0, 0x4440 + quarter));
    }

    // A row's two registers for one wgmma are two apart.
    static DEVICE void expand_word(u32* codes, u32 word, const Fp4Tables& tables, bool repacked) {
        repacked ? tables.expand_repacked(word, codes[0], codes[2]) : tables.expand(word, codes[0], codes[2]);
    }
    static DEVICE void expand_halves(u32* codes, u32 from, const Fp4Tables& tables) {
        codes[0] = tables.expand(load_shared_half(from)), codes[2] = tables.expand(load_shared_half(from + 8));
    }
    static DEVICE u32 word_of(int4 words, int i) {
        return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
    }

    template <bool REPACKED>
    DEVICE void expand_block(u32* codes, const Loaded& loaded, u32 stage, int slab, int block) const {
#pragma unroll
        for (int j = 0; j < 8; ++j) {
            const int lower = j / 4, step = j % 4;
            const Fp4Tables tables = tables_of(loaded.folded[lower].downs, REORDERS ? lane_index() % 4 : step);
            if (REORDERS || REPACKED)
                expand_word(codes + 4 * step + lower, word_of(loaded.words[lower], step), tables, REPACKED);
            else
                expand_halves(codes + 4 * step + lower, chunk_address(stage, slab, lower, 4 * block + step), tables);
        }
    }

    static DEVICE bool is_folded(u32 scales) {
        return uniform(load_shared_word(scales + Shape::FOLDING)) == FOR_ALL_ROWS;
    }

    template <int WIDTH, bool REPACKED>
    DEVICE int add_ahead(StageRing<Shape>& ring, int most) {
        u32 codes[2][16];
        const auto expand = [&](int block) {
            const Loaded loaded = load(ring.operands(), ring.scales(), 0, block, REPACKED);
            expand_block<REPACKED>(codes[block], loaded, ring.operands(), 0, block);
            pin<16>(codes[block]);
        };
        expand(0);
        int stages = 0;
#pragma unroll 1
        for (bool goes_on = true; goes_on;) {
            const u32 stage = ring.operands(), scales = ring.scales(), empty = ring.empty();
#pragma unroll
            for (int block = 0; block < 2; ++block) {
                float product[WIDTH / 2];
                start_e4m3_product<WIDTH, 128>(product, codes[block],
                                               descriptor_start(stage + block * Shape::TOKEN_BLOCK_BYTES));
                if (block == 1) ring.advance(), goes_on = ++stages < most;
                if (block == 1 && goes_on) ring.wait_until_full();
                expand(1 - block);  // after the last stage, of whatever the next one holds
                if (block == 1) goes_on &= is_folded(ring.scales());
                TokenScales<WIDTH> tokens;
                finish_product<WIDTH>(product), pin<16>(codes[block]);
                tokens.read(scales + block * Shape::ROWS * sizeof(float));
                tokens.add_scaled(values[0], product, 1, 1);
            }
            fence_for_tma(), arrive_for_warp(empty);
        }
        return stages;
    }

    template <int WIDTH, bool REPACKED>
    DEVICE void add_folded(u32 stage, u32 scales, Loaded next) {
        TokenScales<WIDTH> tokens;
#pragma unroll
        for (int i = 0; i < 2 * SLABS; ++i) {
            const int block = i / SLABS, slab = i % SLABS;
            const Loaded loaded = next;
            u32 codes[16];
            const auto read_tokens = [&] {
                if (slab == 0) tokens.read(scales + block * Shape::ROWS * sizeof(float));
            };
            if (REORDERS) read_tokens();
            expand_block<REPACKED>(codes, loaded, stage, slab, block);
            float product[WIDTH / 2];
            start_e4m3_product<WIDTH, 128>(product, codes, descriptor_start(stage + block * Shape::TOKEN_BLOCK_BYTES));
            if (i + 1 < 2 * SLABS) next = load(stage, scales, (i + 1) % SLABS, (i + 1) / SLABS, REPACKED);
            if (!REORDERS) read_tokens();
            finish_product<WIDTH>(product);
            const auto row_scale = [&](int lower) { return Shape::SHARES_SCALES ? 1 : loaded.folded[lower].scale; };
            tokens.add_scaled(values[slab], product, row_scale(0), row_scale(1));
        }
    }

    // Multiplies each 32 weights apart. If reordered, that takes a whole block's wgmmas, with zeros for the rest.
    template <int WIDTH>
    DEVICE void add_by_quarters(u32 stage, u32 scales, const Tile& tile, int k) {
        constexpr int K = REORDERS ? 128 : 32;
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
#pragma unroll 1
            for (int quarter = 0; quarter < 8; ++quarter) {
                const Loaded loaded = load(stage, scales, slab, quarter / 4, false);
                u32 codes[K / 8];
                float rows[2], product[WIDTH / 2];
#pragma unroll
                for (int lower = 0; lower < 2; ++lower) {
                    FoldedScales folded = loaded.folded[lower];
                    if (folded.downs == FoldedScales::UNFIT)
                        folded = {FOLDED_TOP * 0x01010101, unfolded_scale(tile, slab, lower, 8 * k + quarter)};
                    __syncwarp();
                    const Fp4Tables tables = tables_of(folded.downs, quarter % 4);
                    const u32 own = chunk_address(stage, slab, lower, quarter);
                    if constexpr (REORDERS) {
                        const int4 words = quarter % 4 == lane_index() % 4 ? loaded.words[lower] : int4{};
#pragma unroll
                        for (int step = 0; step < 4; ++step)
                            expand_word(codes + 4 * step + lower, word_of(words, step), tables, is_repacked());
                    } else if (is_repacked()) {
                        expand_word(codes + lower, __float_as_uint(load_shared(own + lane_index() % 4 * 2)), tables,
                                    true);
                    } else {
                        expand_halves(codes + lower, own, tables);
                    }
                    rows[lower] = folded.scale;
                }
                const u32 along_k = quarter / 4 * Shape::TOKEN_BLOCK_BYTES + (REORDERS ? 0 : quarter % 4 * 32);
                start_e4m3_product<WIDTH, K>(product, codes, descriptor_start(stage + along_k));
                TokenScales<WIDTH> tokens;
                tokens.read(scales + quarter * PARTS / 8 * Shape::ROWS * sizeof(float));
                finish_product<WIDTH>(product);
                tokens.add_scaled(values[slab], product, rows[0], rows[1]);
            }
        }
    }

    DEVICE float unfolded_scale(const Tile& tile, int slab, int lower, int index) const {
        const Params& p = rematerialized(params);
        const int row = WeightRows<Shape>(p, tile).existing(p, own_column(slab, lower, rematerialized_lane()));
        return load_scale(p.b_scales, tile.group, row, smaller(index, (p.tiling.k - 1) / 32));
    }
};

template <class Shape, bool FP4 = Shape::Format::FP4>
struct MixedAccumulator : DirectAccumulator<Shape> {};
template <class Shape>
struct MixedAccumulator<Shape, true> : Fp4Accumulator<Shape> {};
