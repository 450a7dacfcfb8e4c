// Runs the grouped schedules on a warp of coroutines, with hostile layouts: each live row comes up once in each
// column with its own group, only padding is zeroed, and cluster peers agree.
#include <ucontext.h>

#include <algorithm>
#include <climits>
#include <functional>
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
static u32 warp_minimum(u32 value) {
    return collective(value, [] { return *std::min_element(posted, posted + 32, std::less<u32>()); });
}
static int lowest_bit(u32 bits) { return __builtin_ctz(bits); }
static void warm_cache(const void*) {}

#include "schedule/grouped.cuh"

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

constexpr int DEAD = -1, ZEROED = -2;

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
        if (*std::max_element(begin, end) >= 0) std::replace(begin, end, DEAD, ZEROED);
    }
    return rows;
}

static void check(Tiling t, const Groups& groups, const std::vector<int>& layout, int band, int clusters) {
    const int columns = ceil_div(t.n, COLUMNS * t.cluster_columns);
    t.last_column = columns - 1, t.per_band = divisor(band * columns), t.band_height = divisor(band);
    t.cluster_height = divisor(ROWS * t.cluster_rows);
    const std::vector<int> expected = expected_rows(groups, layout, t.m);
    std::vector<std::vector<int>> found(columns * t.cluster_columns, std::vector<int>(expected.size(), DEAD));
    for (int cluster = 0; cluster < clusters; ++cluster) {
        std::vector<int> shared[2];
        for (int rank = 0; rank < t.cluster_rows * t.cluster_columns; ++rank)
            run_on_warp([&] {
                for_each_grouped_tile<ROWS, COLUMNS>(t, groups, {cluster, clusters, rank}, [&](Tile tile) {
                    if (lane > 0) return;
                    shared[rank].insert(shared[rank].end(), {tile.group, t.cluster_rows > 1 ? tile.n0 : tile.m0});
                    for (int i = -tile.zero_before; i < tile.rows + tile.zero_after; ++i) {
                        REQUIRE(tile.m0 + i >= 0 && tile.m0 + i < t.m);
                        int& row = found.at(tile.n0 / COLUMNS).at(tile.batch * t.m + tile.m0 + i);
                        REQUIRE(row == DEAD);
                        row = i < 0 || i >= tile.rows ? ZEROED : tile.group;
                    }
                });
            });
        REQUIRE(t.cluster_rows * t.cluster_columns == 1 || shared[0] == shared[1]);
    }
    for (const auto& column : found) REQUIRE(column == expected);
}

int main() {
    std::mt19937 random(1);
    const auto up_to = [&](int most) { return 1 + int(random() % most); };
    for (int trial = 0; trial < 600; ++trial) {
        Tiling tiling = {};
        tiling.m = up_to(700), tiling.n = up_to(120);
        tiling.cluster_rows = 1 + (trial % 3 == 1), tiling.cluster_columns = 1 + (trial % 3 == 2);
        const GroupKind kind = GroupKind(ROW_IDS + trial % 4);
        const bool is_aligned = kind == ROW_IDS || kind == ENDS;
        const int count = up_to(kind == COUNTS || trial % 5 ? 6 : 70), hostile[] = {-1, -1, INT_MIN, INT_MAX, count};
        std::vector<int> layout(kind == ROW_IDS ? tiling.m : count + (kind == OFFSETS));
        for (size_t i = 0; i < layout.size(); ++i) {
            const int ordinary = kind == ROW_IDS  ? up_to(count) - 1
                                 : kind == COUNTS ? up_to(tiling.m)
                                                  : int(i * tiling.m / count) + up_to(90);
            layout[i] = kind == ROW_IDS && i > 0 && up_to(80) > 1 ? layout[i - 1]
                        : up_to(kind == ROW_IDS ? 2 : 20) == 1    ? hostile[up_to(5) - 1]
                                                                  : ordinary;
        }
        const Groups groups = {(const char*)layout.data(),          4, kind, count, is_aligned && up_to(2) == 1,
                               divisor(is_aligned ? up_to(130) : 1)};
        check(tiling, groups, layout, up_to(4), up_to(3));
    }
    std::puts("ok");
}
