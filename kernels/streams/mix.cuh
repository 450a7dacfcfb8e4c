// A hyper-connection's new streams. A thread reads four columns of all of a token's before it writes any.
#pragma once
#include "formats/quad.cuh"
#include "params/streams.cuh"

DEVICE void mix_streams(const MixStreams& params) {
    wait_for_prior_kernel();
    let_next_kernel_start();
    for (u32 index = blockIdx.x * AUXILIARY_THREADS + threadIdx.x; index < params.work;
         index += gridDim.x * AUXILIARY_THREADS) {
        u32 quad = index;
        const int token = params.per_token.take_from(quad), column = 4 * quad, count = params.width - column;
        const auto share = [&](const View& mix, int from, int to) {
            return *(const float*)quad_address(mix, {token, from, to});
        };
        const float4 x = load_quad(params.x, {token, 0, column, count}, params.vector);
        float4 streams[STREAMS];
#pragma unroll
        for (int i = 0; i < STREAMS; ++i)
            streams[i] = load_quad(params.residual, {token, i, column, count}, params.vector);
#pragma unroll
        for (int to = 0; to < STREAMS; ++to) {
            float4 sum = scaled_plus(x, share(params.post_mix, 0, to), {});
#pragma unroll
            for (int i = 0; i < STREAMS; ++i) sum = scaled_plus(streams[i], share(params.comb_mix, i, to), sum);
            store_16bit_quad(params.new_residual, {token, to, column, count}, params.vector, sum);
        }
    }
}
