// One token's down products, as one product whose K runs over all its experts and the shared ones. So it also combines.
#pragma once
#include "gemv/stream.cuh"
#include "moe/other_terms.cuh"

template <class Format>
struct DownGemv {
    static constexpr int STAGES = Format::OWN_SCALES ? SHORT_DOWN_STAGES : DOWN_STAGES;
    using Stream = WeightStream<Format, STAGES>;
    // More loads before the wait would delay the first kernel's last ones.
    static constexpr int EARLY_STAGES = 2;
    static constexpr int PARTS = Stream::Memory::PARTS, PART_VALUES = Stream::Memory::PART_VALUES,
                         IN_FLIGHT = Format::OWN_SCALES ? 3 : 4;
    const GemvDown& params;
    const Gemv& gemv = params.gemv;
    Stream stream{gemv};
    const int warp = stream.warp, lane = stream.lane;

    // The first kernel lets this one start only after its own wait, so all but the hidden values can be read at once.
    DEVICE void run() {
        let_next_kernel_start();
        stream.memory.touch(params);
        see_earlier_writes();
        const int experts = experts_of_slots(gemv);
        u32 index = stream.step();
        const int k_block = gemv.block_strips.take_from(index), strip = strip_of_block(index);
        const Piece piece(gemv, k_block);
        const auto place = stream.locate(gemv.weights[piece.is_dense], strip, piece.index, k_block);
        const int expert = warp_broadcast(experts, piece.slot);
        stream.describe(place, strip < gemv.strips && k_block < gemv.k_blocks.value ? expert : -1);
        stream.template fill<0, EARLY_STAGES>();

        float share = gemv.weighs_hidden ? 1 : share_of_slot(gemv, piece.slot);
        if (params.others.shared_gate.base) {
            const float gate = shared_gate<32 * GEMV_WARPS>(params.others, 0, params.width, stream.memory.exchange);
            share = piece.is_dense ? gate : share;
        }
        const float rest = has_own_strip(gemv) ? other_terms(experts, own_column()) : 0;
        HiddenLoads loads(gemv, warp, 0);

        wait_for_prior_kernel();
        loads.start(gemv);
        __syncthreads();  // or those loads would wait in line behind the weights
        stream.template fill<EARLY_STAGES, STAGES>();
        store_hidden(loads), stream.memory.store_zeros();
        __syncthreads();
        stream.multiply(share);
        __syncthreads();
        if (!has_own_strip(gemv)) return;
        const float2 sums = stream.memory.total(warp, gemv.k_blocks.value, gemv.block_strips.value);
        if (lane < STRIP_ROWS) store_float(params.output, 0, own_column(), rest + (lane < HALF_ROWS ? sums.x : sums.y));
    }

   private:
    DEVICE int own_column() const { return STRIP_ROWS * strip_of_block(warp) + rematerialized_lane() % STRIP_ROWS; }

    // The biases, and the token itself.
    DEVICE float other_terms(int experts, int column) const {
        const OtherTerms& others = params.others;
        const View &of_experts = gemv.weights[0].bias, &of_mlp = gemv.weights[1].bias;
        float sum = of_mlp.base ? load_float(of_mlp, 0, column) : 0;
        if (of_experts.base)
#pragma unroll 1
            for (int slot = 0; slot < gemv.top_k; ++slot)
                if (const int expert = warp_broadcast(experts, slot); expert >= 0)
                    sum += share_of_slot(gemv, slot) *
                           load_float(of_experts.dtype, quad_address(of_experts, {expert, 0, column}));
        if (float share; others.identities && identities_share(others, 0, gemv.top_k, share))
            sum += share * load_float(others.tokens, 0, column);
        return sum;
    }

    // The values of a choice that is not here are anything, and count for nothing.
    struct HiddenLoads {
        int offsets[IN_FLIGHT];
        float4 quads[IN_FLIGHT];

        DEVICE HiddenLoads(const Gemv& gemv, int warp, int first) {
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) {
                const u32 part = part_of(warp, first + i);
                const Piece piece(gemv, part / PARTS);
                const int column = (piece.index * PARTS + part % PARTS) * PART_VALUES + 4 * lane_index();
                const bool exists = 4 * lane_index() < PART_VALUES && column < gemv.weights[piece.is_dense].k;
                offsets[i] = kept(exists ? piece.slot * gemv.hidden_stride + column : -1);
            }
        }

        DEVICE void start(const Gemv& gemv) {
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i)
                quads[i] = offsets[i] < 0 ? float4{} : __ldcg((const float4*)((const float*)gemv.hidden + offsets[i]));
        }
    };

    DEVICE void store_hidden(HiddenLoads loads) const {
#pragma unroll 1
        for (int round = 0; part_of(warp, round) < PARTS * gemv.k_blocks.value; round += IN_FLIGHT) {
            if (round) loads = HiddenLoads(gemv, warp, round), loads.start(gemv);
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) {
                if (part_of(warp, round + i) >= PARTS * gemv.k_blocks.value) break;
                float scale;
                const uint2 quad = round_token<Format>(loads.quads[i], gemv.quantizes, gemv.power_of_two, scale);
                stream.memory.store_token(part_of(warp, round + i), quad, scale);
            }
        }
    }
};

template <class Format>
DEVICE void gemv_down(const GemvDown& params) {
    DownGemv<Format>{params}.run();
}
