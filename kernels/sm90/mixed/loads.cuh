// The TMA loads of a mixed-input kernel. It stands in for TileLoads.
#pragma once
#include "sm90/mixed/shape.cuh"
#include "sm90/tile_loads.cuh"

template <class Shape>
struct MixedLoads {
    using Part = OperandPart<typename Shape::Format>;
    using Rows = WeightRows<Shape>;
    static constexpr bool MAY_BE_SIMPLE = false;
    static constexpr int HALVES = Shape::COLUMNS > Rows::HALF ? 2 : 1;
    typename Part::Load loads[HALVES], tokens = {};
    int bytes = 0;

    DEVICE MixedLoads(const InputMaps& maps, const Params& params, const Tile& tile, int early_end) {
        const Pipeline& s = params.pipeline;
        const Rows rows(params, tile);
        if constexpr (Shape::TOKENS_BY_TMA) {
            const Part part = {&maps.a, s.a, s.token_policy, 0, tile.m0, tile.batch, tile.rows, 0};
            tokens = part.load(0), bytes = Shape::Format::TOKEN_BLOCKS * part.rows_loaded(0) * BLOCK_K;
        }
#pragma unroll
        for (int half = 0; half < HALVES; ++half) {
            const int offset = Shape::A_BYTES + half * Rows::HALF * BLOCK_K,
                      row = rows.in_tensor(params, half * Rows::HALF);
            const Part part = {&maps.b, s.b, s.weight_policy, offset, row, tile.group, rows.live[half], early_end};
            loads[half] = part.load(0), bytes += part.rows_loaded(0) * BLOCK_K;
            if (Rows::is_in_up_tensor(params, half * Rows::HALF)) loads[half].map = &maps.b.short_box;
        }
    }

    DEVICE bool is_simple() const { return false; }

    template <bool>
    DEVICE void start(u32 stage, int k, const KCursor<typename Shape::Format>& cursor, u32 barrier) const {
#pragma unroll
        for (const auto& load : loads)
            if (k >= load.first_k) load.start(false, stage, cursor, barrier);
#pragma unroll
        for (int block = 0; block < Shape::Format::TOKEN_BLOCKS && Shape::TOKENS_BY_TMA; ++block) {
            const Corner corner = {Shape::Format::TOKEN_BLOCKS * cursor.k() + block * BLOCK_K, tokens.row,
                                   tokens.batch};
            tma_load(stage + block * Shape::TOKEN_BLOCK_BYTES, *tokens.map, corner, barrier, tokens.policy);
        }
    }

    template <class Visit>
    DEVICE void for_weights(Visit visit) const {
#pragma unroll
        for (const auto& load : loads)
            if (load.first_k != Part::Load::NEVER) visit(load, false);
    }
};
