// The TMA loads that fill a stage. The loading loop's pace bounds small tiles, so all that can be is worked out once a
// tile.
#pragma once
#include "sm90/k_cursor.cuh"
#include "sm90/pipeline.cuh"

template <class Format>
struct BoxLoad {
    static constexpr int NEVER = 1 << 30, CHUNK = 64;
    const TensorMap* map;
    u32 policy;
    int offset, row, batch;
    int first_k;  // the main loop issues it from this K block on
    int chunks;   // of a transposed operand; else 0

    // Calls visit(offset in the stage, corner) for each box.
    template <bool ONE, class Visit>
    DEVICE void for_each_box(const KCursor<Format>& cursor, Visit visit) const {
        if (Format::SCALED) return visit(offset, Corner{cursor.k(), row, batch});
        int chunk = 0;
#pragma unroll 1
        do {
            const int across = row + chunk * CHUNK, layer = batch + cursor.layer;
            visit(offset + chunk * CHUNK * BLOCK_K,
                  Corner{chunks ? across : cursor.k(), chunks ? cursor.k() : across, layer});
        } while (!ONE && ++chunk < chunks);
    }

    template <bool ONE = false>
    DEVICE void start(bool for_pair, u32 stage, const KCursor<Format>& cursor, u32 barrier) const {
        for_each_box<ONE>(cursor, [&](int place, Corner corner) {
            if (for_pair)
                tma_load_for_pair(stage + place, *map, corner, barrier, policy);
            else
                tma_load(stage + place, *map, corner, barrier, policy);
        });
    }

    DEVICE void prefetch(const KCursor<Format>& cursor) const {
        for_each_box<false>(cursor, [&](int, Corner corner) { tma_prefetch(*map, corner); });
    }
};

// One operand's part of a tile: a box, or two of half the height.
//
// TMA takes several times as long over a row past the tensor's edge as over a real one, so a box with few live rows
// uses the map with the short box. Its other rows keep whatever the stage held, and reach only dead outputs.
template <class Format>
struct OperandPart {
    using Load = BoxLoad<Format>;
    const OperandMaps* maps;
    Boxes boxes;
    u32 policy;
    int offset, row, batch, live_rows, first_k;

    DEVICE bool is_transposed() const { return !Format::SCALED && boxes.transposed; }
    DEVICE int rows_loaded(int box) const {
        const int live = live_rows - box * boxes.rows;
        if (is_transposed()) return round_up(clamped(live, boxes.rows), Load::CHUNK);
        return live <= 0 ? 0 : live <= boxes.short_rows ? boxes.short_rows : boxes.rows;
    }
    DEVICE Load load(int box) const {
        return {is_transposed() || rows_loaded(box) == boxes.rows ? &maps->full_box : &maps->short_box,
                policy,
                offset + box * boxes.rows * BLOCK_K,
                row + box * boxes.rows,
                boxes.batched ? batch : 0,
                rows_loaded(box) ? first_k : Load::NEVER,
                is_transposed() ? rows_loaded(box) / Load::CHUNK : 0};
    }
};

// When two blocks share an operand, each loads half of it for both.
template <class Shape>
struct TileLoads {
    using Part = OperandPart<typename Shape::Format>;
    using Load = typename Part::Load;
    static constexpr bool MAY_BE_SIMPLE = Shape::ROWS * Shape::COLUMNS <= 128 * 128;
    Share share;
    Load first, second, for_pair;
    int bytes;  // that land in this block

    // The weights of the K blocks before `early_end` are left to `for_weights`.
    DEVICE TileLoads(const InputMaps& maps, const Params& params, const Tile& tile, int early_end)
        : share(Shape::MAY_SHARE ? tile.share : NOTHING) {
        const Pipeline& s = params.pipeline;
        const int columns = smaller(params.tiling.n - tile.n0, Shape::COLUMNS);
        // Where each tile has its own run of K, the cursor alone picks the layer.
        const bool has_runs =
            !Shape::Format::SCALED && (params.k_groups.kind != UNGROUPED || params.tiling.summed_blocks);
        const int batch = has_runs ? 0 : tile.batch, group = has_runs ? 0 : tile.group;
        const Part a = {&maps.a, s.a, s.token_policy, 0, tile.m0, batch, tile.rows, 0};
        const Part b = {&maps.b, s.b, s.weight_policy, Shape::A_BYTES, tile.n0, group, columns, early_end};
        bytes = (a.rows_loaded(0) + b.rows_loaded(0)) * BLOCK_K;
        first = b.load(0), second = a.load(0), for_pair = {.first_k = Load::NEVER};
        if (share == NOTHING) return;
        const Part own = share == TOKENS ? b : a, common = share == TOKENS ? a : b;
        bytes += (a.rows_loaded(1) + b.rows_loaded(1)) * BLOCK_K;
        first = own.load(0), second = own.load(1), for_pair = common.load(cluster_rank());
    }

    // One box of each operand. That gets a loop of its own where tiles are small, and stages follow each other fast.
    DEVICE bool is_simple() const {
        return MAY_BE_SIMPLE && share == NOTHING && first.chunks <= 1 && second.chunks <= 1;
    }

    template <bool SIMPLE>
    DEVICE void start(u32 stage, int k, const KCursor<typename Shape::Format>& cursor, u32 barrier) const {
        if (SIMPLE)
            return first.template start<true>(false, stage, cursor, barrier),
                   second.template start<true>(false, stage, cursor, barrier);
        if (k >= first.first_k) first.start(false, stage, cursor, barrier);
        if (k >= second.first_k) second.start(false, stage, cursor, barrier);
        if (Shape::MAY_SHARE && k >= for_pair.first_k) for_pair.start(true, stage, cursor, barrier);
    }

    // A product that loads early never cuts up an operand that is not shared.
    template <class Visit>
    DEVICE void for_weights(Visit visit) const {
        if (share != WEIGHTS && first.first_k != Load::NEVER) visit(first, false);
        if (share == WEIGHTS && for_pair.first_k != Load::NEVER) visit(for_pair, true);
    }
};
