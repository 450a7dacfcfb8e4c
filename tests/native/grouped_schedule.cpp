// Runs the grouped schedules on a warp of coroutines, with hostile layouts: each live row comes up once in each
// column with its own group, only padding is zeroed, and cluster peers agree.
#include <ucontext.h>

#include <algorithm>
#include <climits>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

#include "schedule_support.h"

static ucontext_t caller, lanes[32];
static int lane, posted[32];
static std::function<void()> warp_body;

static int lane_index() { return lane; }
static void wait_for_all_lanes() {
    const int me = lane;
    swapcontext(&lanes[me], &lanes[lane = (me + 1) % 32]);
}
template <class Read>
static int collective(int value, Read read) {
    posted[lane] = value;
    wait_for_all_lanes();
    const int result = read();
    wait_for_all_lanes();
    return result;
}
static int warp_broadcast(int value, int from) {
    return collective(value, [&] { return posted[from]; });
}
static int warp_shift_up(int value, int distance) {
    return warp_broadcast(value, lane < distance ? lane : lane - distance);
}
static u32 warp_ballot(bool vote) {
    return collective(vote, [] {
        u32 bits = 0;
        for (int i = 0; i < 32; ++i) bits |= u32(posted[i]) << i;
        return bits;
    });
}
static u32 warp_sum(u32 value) {
    return collective(value, [] { return std::accumulate(posted, posted + 32, 0); });
}
static int lowest_bit(u32 bits) { return __builtin_ctz(bits); }
static int highest_bit(u32 bits) { return 31 - __builtin_clz(bits); }
static void warm_cache(const void*) {}

#include "schedule/grouped.cuh"
#include "schedule/padding.cuh"

static void run_on_warp(std::function<void()> body) {
    static char stacks[32][1 << 15];
    warp_body = body;
    for (lane = 0; lane < 32; ++lane) {
        getcontext(&lanes[lane]);
        lanes[lane].uc_stack = {stacks[lane], 0, sizeof stacks[lane]};
        lanes[lane].uc_link = lane < 31 ? &lanes[lane + 1] : &caller;
        makecontext(&lanes[lane], [] { warp_body(), ++lane; }, 0);
    }
    swapcontext(&caller, &lanes[lane = 0]);
}

constexpr int DEAD = -1, CLEARED = -2;

// The group of each row, with the batches of a masked product end to end.
static std::vector<int> expected_rows(const Groups& groups, const std::vector<int>& layout, int m) {
    std::vector<int> rows(groups.kind == COUNTS ? m * groups.count : m, DEAD);
    const int alignment = groups.alignment.value, first = groups.kind == OFFSETS;
    for (int row = 0; row < m && groups.kind == ROW_IDS; ++row)
        if (layout[row] >= 0 && layout[row] < groups.count) rows[row] = layout[row];
    for (int group = 0, furthest = first ? std::clamp(layout[0], 0, m) : 0;
         group < groups.count && groups.kind != ROW_IDS; ++group) {
        const int end = std::clamp(layout[group + first], 0, m);
        for (int row = groups.kind == COUNTS ? 0 : round_up(furthest, alignment); row < end; ++row)
            rows[(groups.kind == COUNTS ? group * m : 0) + row] = group;
        furthest = std::max(furthest, end);
    }
    for (int top = 0; top < m && groups.zero_padding; top += alignment) {
        const auto begin = rows.begin() + top, end = rows.begin() + std::min(top + alignment, m);
        if (groups.zero_padding == ALL_ZEROED || *std::max_element(begin, end) >= 0)
            std::replace(begin, end, DEAD, CLEARED);
    }
    return rows;
}

static void check_peers(const std::vector<Tile>& first, const std::vector<Tile>& second) {
    REQUIRE(first.size() == second.size());
    for (size_t i = 0; i < first.size(); ++i) {
        const Tile &a = first[i], &b = second[i];
        REQUIRE(a.group == b.group && a.share == b.share && a.share != NOTHING);
        REQUIRE(a.share == WEIGHTS ? a.n0 == b.n0 : a.m0 == b.m0 && a.rows == b.rows);
    }
}

template <int SLABS>
static void check(Tiling t, const Groups& groups, const std::vector<int>& layout, int raster_group, int clusters) {
    const int columns = ceil_div(t.n, COLUMNS);
    t.last_column = columns - 1, t.per_raster_group = divisor(raster_group * columns),
    t.raster_height = divisor(raster_group);
    t.clusters = divisor(clusters);
    const std::vector<int> expected = expected_rows(groups, layout, t.m);
    std::vector<std::vector<int>> found(columns, std::vector<int>(expected.size(), DEAD));
    const auto mark = [&](int column, int batch, int row, int value) {
        REQUIRE(row >= 0 && row < t.m && found.at(column).at(batch * t.m + row) == DEAD);
        found[column][batch * t.m + row] = value;
    };
    for (int cluster = 0; cluster < clusters; ++cluster) {
        std::vector<Tile> tiles[2];
        for (int rank = 0; rank < t.sharing_blocks; ++rank) {
            run_on_warp([&] {
                const auto visit = [&](Tile tile) {
                    if (lane == 0) tiles[rank].push_back(tile);
                };
                const auto zero = [&](int row) {
                    for (int column = 0; column < columns && lane == 0; ++column) mark(column, 0, row, CLEARED);
                };
                GroupedSchedule<ROWS, SLABS, COLUMNS>{t, groups, {cluster, clusters, rank}}.for_each_tile(visit);
                const int block = cluster * t.sharing_blocks + rank;
                if (groups.zero_padding)
                    for_each_padding_row<SLABS == 1 ? 1 : 4>(groups, t.m, block, clusters * t.sharing_blocks, zero);
            });
            for (const Tile& tile : tiles[rank]) {
                REQUIRE(tile.rows > 0 && tile.rows <= ROWS * SLABS && (tile.n0 < t.n || rank == 1));
                for (int i = 0; i < tile.rows && tile.n0 < t.n; ++i)
                    mark(tile.n0 / COLUMNS, groups.kind == COUNTS ? tile.batch : 0, tile.m0 + i, tile.group);
            }
        }
        if (t.sharing_blocks > 1) check_peers(tiles[0], tiles[1]);
    }
    for (const auto& column : found) REQUIRE(column == expected);
}

int main() {
    std::mt19937 random(1);
    const auto up_to = [&](int most) { return 1 + int(random() % most); };
    const int run_lengths[] = {3, 20, 80, 80, 900};
    for (int trial = 0; trial < 600; ++trial) {
        Tiling tiling = {};
        const GroupKind kind = GroupKind(ROW_IDS + trial % 4);
        tiling.m = kind == ROW_IDS && up_to(3) == 1 ? 4000 + up_to(6000) : trial % 7 ? up_to(700) : 4 * up_to(900);
        tiling.n = up_to(120), tiling.sharing_blocks = up_to(2);
        const bool is_aligned = kind == ROW_IDS || kind == ENDS;
        const int count = up_to(kind == COUNTS || trial % 5 ? 6 : 70), hostile[] = {-1, -1, INT_MIN, INT_MAX, count};
        std::vector<int> layout(kind == ROW_IDS ? tiling.m : count + (kind == OFFSETS));
        for (size_t i = 0; i < layout.size(); ++i) {
            const int ordinary = kind == ROW_IDS  ? up_to(count) - 1
                                 : kind == COUNTS ? up_to(tiling.m)
                                                  : int(i * tiling.m / count) + up_to(90);
            layout[i] = kind == ROW_IDS && i > 0 && up_to(run_lengths[trial / 4 % 5]) > 1 ? layout[i - 1]
                        : up_to(kind == ROW_IDS ? 2 : 20) == 1                            ? hostile[up_to(5) - 1]
                                                                                          : ordinary;
        }
        const int padding = is_aligned ? up_to(kind == ROW_IDS ? 3 : 2) - 1 : KEPT;
        int alignment = 1;
        if (is_aligned) alignment = up_to(2) == 1 ? up_to(130) : 1 << up_to(11);
        const Groups groups = {(char*)layout.data(), 4,        kind, count, Padding(padding),
                               divisor(alignment),   UNLISTED, 0,    0,     0};
        const auto checks = {check<1>, check<2>, check<3>};
        checks.begin()[up_to(3) - 1](tiling, groups, layout, up_to(4) * tiling.sharing_blocks, up_to(5));
    }
    std::puts("ok");
}
