// The end of a hyper-connection: a token's next mixes, and the normed sum of its streams. A block takes a token.
#pragma once
#include "formats/quad.cuh"
#include "params/streams.cuh"
#include "ptx/warp.cuh"

struct Collapse {
    static constexpr int WARPS = AUXILIARY_THREADS / 32, PAIRS = STREAMS * STREAMS;
    const CollapseStreams& p;
    const int token;

    DEVICE void run() const {
        __shared__ float shares[STREAMS], squares[WARPS];
        const float pair = threadIdx.x < 32 ? find_mixes(shares) : 0;
        __syncthreads();
        float own = 0;
        for_each_quad(shares, [&](QuadPlace, float4 sum) { own += dot(sum, sum); });
        squares[threadIdx.x / 32] = warp_total(own);
        __syncthreads();
        const float mean = __fdividef(warp_total(lane_index() < WARPS ? squares[lane_index()] : 0), p.width);
        const float factor = p.settings.y_scale * rsqrtf(mean + p.settings.y_epsilon);
        for_each_quad(shares, [&](QuadPlace at, float4 v) {
            const float4 w = load_quad(p.norm_weights, at, p.vector);
            store_16bit_quad(p.y, at, p.vector,
                             {v.x * factor * w.x, v.y * factor * w.y, v.z * factor * w.z, v.w * factor * w.w});
        });
        __syncthreads();
        if (threadIdx.x < 32) balance(pair);
    }

   private:
    DEVICE float& element(const View& view, int row, int column) const {
        return *(float*)quad_address(view, {token, row, column});
    }

    // Lanes 0 to 15 return the logit of a pair of streams. The next four have the shares before the layer, and four
    // more those after.
    DEVICE float find_mixes(float* shares) const {
        const int lane = smaller(lane_index(), MIXES - 1), mix = (lane + 2 * STREAMS) % MIXES, stream = lane % STREAMS;
        float sum = 0, square = 0;
        for (int split = 0; split < p.splits; ++split) {
            sum += *(const float*)quad_address(p.products, {split, token, mix});
            square += *(const float*)quad_address(p.squares, {split, 0, token});
        }
        const float normed = sum * rsqrtf(__fdividef(square, STREAMS * float(p.width)) + p.settings.norm_epsilon);
        const float logit =
            fmaf(normed, load_float(p.mix_scales, 0, smaller(mix / STREAMS, 2)), load_float(p.mix_biases, 0, mix));
        const float sigmoid = rough_inverse(1 + expf(-logit)), pre = sigmoid + p.settings.pre_epsilon;
        if (mix < STREAMS) shares[stream] = p.pre_mix.base ? element(p.pre_mix, 0, stream) : pre;
        __syncwarp();
        if (mix < STREAMS && p.new_pre_mix.base) element(p.new_pre_mix, 0, stream) = pre;
        if (mix / STREAMS == 1) element(p.new_post_mix, 0, stream) = sigmoid * p.settings.post_scale;
        return logit;
    }

    // Calls visit(place, the weighted sum in BF16).
    template <class Visit>
    DEVICE void for_each_quad(const float* shares, Visit visit) const {
        for (int column = 4 * threadIdx.x; column < p.width; column += 4 * AUXILIARY_THREADS) {
            float4 sum = {};
#pragma unroll
            for (int i = 0; i < STREAMS; ++i)
                sum =
                    scaled_plus(load_quad(p.residual, {token, i, column, p.width - column}, p.vector), shares[i], sum);
            visit(QuadPlace{token, 0, column, p.width - column},
                  widen_16bit_quad(BF16, {pack_bf16(sum.x, sum.y), pack_bf16(sum.z, sum.w)}));
        }
    }

    // Sinkhorn's iteration, on a matrix with an element in each of 16 lanes.
    DEVICE void balance(float logit) const {
        const auto other = [](float value, int distance) { return __shfl_xor_sync(ALL_LANES, value, distance); };
        const auto share_of_line = [&](float value, int step, float epsilon) {
            const float two = value + other(value, step);
            return __fdividef(value, two + other(two, 2 * step) + epsilon);
        };
        const float larger_of_two = fmaxf(logit, other(logit, 1)), epsilon = p.settings.sinkhorn_epsilon;
        float value = share_of_line(expf(logit - fmaxf(larger_of_two, other(larger_of_two, 2))), 1, 0) + epsilon;
        value = share_of_line(value, STREAMS, epsilon);
        for (int i = 1; i < p.settings.sinkhorn_iterations; ++i)
            value = share_of_line(share_of_line(value, 1, epsilon), STREAMS, epsilon);
        if (lane_index() < PAIRS) element(p.new_comb_mix, lane_index() / STREAMS, lane_index() % STREAMS) = value;
    }
};

DEVICE void collapse_streams(const CollapseStreams& params) {
    wait_for_prior_kernel();
    let_next_kernel_start();
    for (int token = blockIdx.x; token < params.tokens; token += gridDim.x) Collapse{params, token}.run();
}
