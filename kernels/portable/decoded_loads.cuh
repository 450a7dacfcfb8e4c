// Puts weights of any format and strides into a stage as BF16. Each thread waits for its own loads.
#pragma once
#include "formats/any_weights.cuh"
#include "portable/shape.cuh"

template <int ROWS, int ELEMENTS>
struct DecodedLoads {
    using Plain = PlainLoads<ROWS, ELEMENTS, 16, true>;
    using Rows = typename Plain::Rows;
    using Turned = typename Plain::Turned;
    static constexpr bool DECODES = true;
    static constexpr int BYTES = Plain::BYTES, READS_PAST = 0, RUNS = ELEMENTS / 16;
    int group = 0, first_row = 0, k = 0;

    static DEVICE int row_bytes(int) { return 0; }
    DEVICE void start_at(const Tile& tile, int column) { group = tile.group, first_row = tile.n0, k = column; }
    // No stage is quick.
    DEVICE bool open(const View&, bool, const char*, int, int) { return false; }
    DEVICE void next_quickly(bool, const View&, bool, u32) {}

    DEVICE void decode(const Params& params, u32 panel, int left) {
        const int run = threadIdx.x % RUNS, rows = smaller(params.tiling.n - first_row, ROWS);
#pragma unroll 1
        for (int row = threadIdx.x / RUNS; row < rows; row += PORTABLE_THREADS / RUNS) {
            // Else what follows from it, for every format, would be kept in registers from row to row.
            const int first = k + rematerialized_lane() % RUNS * 16;
            WeightRun weights{((const WeightOnlyParams&)rematerialized(params)).weights[0], group, first_row + row,
                              first, left - 16 * run};
            if (weights.count > 0) weights.load();
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const auto pair = [&](int i) {
                    return int(pack_bf16(weights.values[8 * half + i], weights.values[8 * half + i + 1]));
                };
                store_shared_words(panel + Rows::offset(row, 2 * run + half), {pair(0), pair(2), pair(4), pair(6)});
            }
        }
        k += ELEMENTS;
    }
};

template <int ROWS, int COLUMNS, int ELEMENTS>
struct OperandLoads<DecodedWeights<64>, ROWS, COLUMNS, ELEMENTS> {
    using Tokens = PlainLoads<ROWS, ELEMENTS, 16, true>;
    using Weights = DecodedLoads<COLUMNS, ELEMENTS>;
};
