// Turns a thread's two rows of a panel of GGUF's blocks into the tensor cores' registers.
#pragma once
#include "sm90/weight_only/shape.cuh"

template <class Shape>
struct GgufDecoder {
    using Type = typename Shape::Type;
    using Row = typename Shape::Row;
    static constexpr int SHARING_STEPS = Type::SHARING_RUNS;
    static constexpr bool HAS_OFFSETS = Type::HAS_OFFSETS;
    const int column;
    u32 addresses[2];  // the low bits of the rows' own
    int rows[2] = {};
    // Of 128 in BF16. As a constant, it would be moved into a register for each use.
    const u32 high_byte = 0x43 | lane_index() << 8;

    DEVICE GgufDecoder(const WeightOnlyParams& params, const Tile& tile, int column) : column(column) {
        const WeightSource<Shape> source(params, tile, column);
        for (int lower = 0; lower < 2; ++lower)
            addresses[lower] = u64(source.weights.data.row(tile.group, source.row + 8 * lower));
    }

    template <Decoding>
    DEVICE void open(int panel, int k_block) {
#pragma unroll
        for (int lower = 0; lower < 2; ++lower)
            rows[lower] = panel + (column + 8 * lower) * Shape::PITCH +
                          (Row::ALIGNMENT < 16 ? (addresses[lower] + k_block * Row::BYTES) % 16 : 0);
    }

    template <Decoding>
    DEVICE void fetch(int) {}

    // The scale and the offset that unscaled codes lack.
    DEVICE float2 factors(int step, int lower) const { return Type::factors(block(step, lower), run_of(step)); }

    // A step's four registers.
    template <Decoding WAY>
    DEVICE void decode(u32* registers, int step) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 codes = Type::codes(block(step, i % 2), run_of(step));
            registers[i] = WAY == UNSCALED ? unscaled(codes, i / 2) : rounded(codes, i / 2, factors(step, i % 2));
        }
    }

    template <int>
    DEVICE void finish(const WeightOnlyParams&, const Tile&, float*) const {}

   private:
    static DEVICE int run_of(int step) { return step % (Type::VALUES / 16); }
    DEVICE BlockBytes<Row::ALIGNMENT> block(int step, int lower) const {
        return {shared_bytes() + rows[lower] + 16 * step / Type::VALUES * Type::BYTES, lane_index() % 4,
                shared_bytes() + Shape::TABLE};
    }

    DEVICE u32 unscaled(u32 codes, int pair) const {
        const u32 raised = permute_bytes(codes, high_byte, pair ? 0x4342 : 0x4140);
        return Type::HAS_SIGNED_CODES ? bytes_to_bf16(raised) : plus_bf16(raised, (0xC300 + Type::BIAS) * 0x10001u);
    }

    static DEVICE u32 rounded(u32 codes, int pair, float2 factors) {
        constexpr float BASE = BYTE_BASE + Type::BIAS;
        const auto value = [&](int i) {
            const float raised = raised_byte(codes, 2 * pair + i);
            return Type::HAS_HUGE_SCALES ? (raised - BASE) * factors.x
                                         : fmaf(raised, factors.x, fmaf(-BASE, factors.x, factors.y));
        };
        return pack_bf16(value(0), value(1));
    }
};
