// The TMA loads of a fed kernel, which bring only the weights. It stands in for TileLoads.
#pragma once
#include "fed/shape.cuh"
#include "hopper/tile_loads.cuh"

template <class Shape>
struct WeightLoads {
    using Part = OperandPart<typename Shape::Format>;
    using Rows = WeightRows<Shape>;
    static constexpr bool MAY_BE_SIMPLE = false;
    static constexpr int HALVES = Shape::COLUMNS > Rows::HALF ? 2 : 1;
    typename Part::Load loads[HALVES];
    int bytes = 0;

    DEVICE WeightLoads(const InputMaps& maps, const Params& params, const Tile& tile, int early_end) {
        const Staging& s = params.staging;
        const Rows rows(params, tile);
#pragma unroll
        for (int half = 0; half < HALVES; ++half) {
            const int offset = Shape::A_BYTES + half * Rows::HALF * BLOCK_K, row = rows.of_column(half * Rows::HALF);
            const Part part = {&maps.b, s.b, s.weight_policy, offset, row, tile.group, rows.live[half], early_end};
            loads[half] = part.load(0), bytes += part.rows_loaded(0) * BLOCK_K;
        }
    }

    DEVICE bool is_simple() const { return false; }

    template <bool>
    DEVICE void start(u32 stage, int k, const Depth<typename Shape::Format>& depth, u32 barrier) const {
#pragma unroll
        for (const auto& load : loads)
            if (k >= load.first_k) load.start(false, stage, depth, barrier);
    }

    template <class Visit>
    DEVICE void for_weights(Visit visit) const {
#pragma unroll
        for (const auto& load : loads)
            if (load.first_k != Part::Load::NEVER) visit(load, false);
    }
};
