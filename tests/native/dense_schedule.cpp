// Runs the kernels' own schedule on the host: every K block of every tile comes up once, and cluster peers agree.
#include <map>
#include <random>
#include <tuple>
#include <vector>

#include "schedule/dense.cuh"
#include "schedule_support.h"

static void check(int batches, Tiling t, int raster_group, int clusters) {
    const int rows = ceil_div(t.m, ROWS * t.cluster_rows), columns = ceil_div(t.n, COLUMNS * t.cluster_columns);
    raster_group = smaller(raster_group, rows);
    t.split_blocks = t.k_blocks / t.splits, t.longer_splits = t.k_blocks % t.splits;
    t.work = batches * rows * columns, t.full_raster_groups = rows / raster_group, t.last_column = columns - 1;
    t.per_batch = divisor(rows * columns), t.per_raster_group = divisor(raster_group * columns);
    t.raster_height = divisor(raster_group),
    t.last_raster_height = divisor(rows % raster_group ? rows % raster_group : 1);

    std::map<std::tuple<int, int, int, int>, int> visits;
    for (int cluster = 0; cluster < clusters; ++cluster) {
        std::vector<std::vector<Tile>> peers(t.cluster_rows * t.cluster_columns * t.splits);
        for (size_t rank = 0; rank < peers.size(); ++rank)
            for_each_dense_tile<ROWS, COLUMNS>(t, {cluster, clusters, int(rank)},
                                               [&](Tile tile) { peers[rank].push_back(tile); });
        for (size_t rank = 0; rank < peers.size(); ++rank) {
            const auto& tiles = peers[rank];
            const KRun run = share_of_k(t, rank, BLOCK_K);
            REQUIRE(run.begin % BLOCK_K == 0 && run.end <= t.k && (run.end % BLOCK_K == 0 || run.end == t.k));
            REQUIRE(tiles.size() == peers[0].size());
            for (size_t i = 0; i < tiles.size(); ++i) {
                const Tile &tile = tiles[i], &first = peers[0][i];
                REQUIRE(tile.batch == first.batch && tile.batch < batches);
                REQUIRE((t.cluster_rows > 1 || tile.m0 == first.m0) && (t.cluster_columns > 1 || tile.n0 == first.n0));
                REQUIRE(tile.m0 % ROWS == 0 && tile.n0 % COLUMNS == 0);
                REQUIRE(tile.rows == (tile.m0 < t.m ? smaller(t.m - tile.m0, ROWS) : 0));
                for (int k = run.begin; k < run.end && tile.rows > 0 && tile.n0 < t.n; k += BLOCK_K)
                    REQUIRE(++(visits[{tile.batch, tile.m0, tile.n0, k}]) == 1);
            }
        }
    }
    REQUIRE(int(visits.size()) == batches * ceil_div(t.m, ROWS) * ceil_div(t.n, COLUMNS) * t.k_blocks);
}

int main() {
    std::mt19937 random(1);
    const auto up_to = [&](int most) { return 1 + int(random() % most); };
    for (int trial = 0; trial < 3000; ++trial) {
        Tiling tiling = {};
        const int kind = trial % 4;
        tiling.m = up_to(900), tiling.n = up_to(500);
        tiling.cluster_rows = 1 + (kind == 1), tiling.cluster_columns = 1 + (kind == 2),
        tiling.splits = kind == 3 ? up_to(8) : 1;
        tiling.k_blocks = tiling.splits + up_to(9) - 1;
        tiling.k = (tiling.k_blocks - 1) * BLOCK_K + up_to(BLOCK_K);
        check(up_to(3), tiling, up_to(9), up_to(140));
    }
    std::puts("ok");
}
