// The TMA loads of a wide gated kernel. It stands in for TileLoads. Two blocks that share weights load a piece each.
#pragma once
#include "sm90/tile_loads.cuh"
#include "sm90/wide_gated/shape.cuh"

template <class Shape>
struct WideGatedLoads {
    using Load = BoxLoad<typename Shape::Format>;
    using Rows = WeightRows<Shape>;
    static constexpr bool MAY_BE_SIMPLE = false;
    const InputMaps& maps;
    const Params& params;
    const Rows rows;
    const int m0, group, early_end;
    const bool shares, gathers;
    const int bytes = Shape::STAGE_BYTES - (gathers ? Shape::A_BYTES : 0);

    DEVICE WideGatedLoads(const InputMaps& maps, const Params& params, const Tile& tile, int early_end)
        : maps(maps),
          params(params),
          rows(params, tile),
          m0(tile.m0),
          group(params.pipeline.b.batched ? tile.group : 0),
          early_end(early_end),
          shares(tile.share == WEIGHTS),
          gathers(Shape::gathers(params, tile.rows)) {}

    DEVICE bool is_simple() const { return false; }

    template <bool>
    DEVICE void start(u32 stage, int k, const KCursor<typename Shape::Format>& cursor, u32 barrier) const {
        if (k >= early_end)
            for_weights(
                [&](const Load& load, bool for_pair) { load.template start<true>(for_pair, stage, cursor, barrier); });
        if (!gathers) tma_load(stage, maps.a.full_box, {cursor.k(), m0, 0}, barrier, params.pipeline.token_policy);
    }

    template <class Visit>
    DEVICE void for_weights(Visit visit) const {
        const Pipeline& s = params.pipeline;
#pragma unroll
        for (int run = 0; run < Shape::SCALE_RUNS; ++run) {
            if (shares && run / 2 != cluster_rank()) continue;
            const int column = Shape::column_of_run(run), offset = Shape::A_BYTES + run * Shape::SCALE_RUN * BLOCK_K;
            const TensorMap* map = Rows::is_in_up_tensor(params, column) ? &maps.b.short_box : &maps.b.full_box;
            visit(Load{map, s.weight_policy, offset, rows.in_tensor(params, column), group, 0, s.b.transposed}, shares);
        }
    }
};
