// A program written against release 0.2, which uses what that adds. Never edit it, or the header beside it.
#include <ferrogemm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition)                                                                  \
    do {                                                                                    \
        if (!(condition)) {                                                                 \
            printf("line %d: %s; last error: %s\n", __LINE__, #condition, fg_last_error()); \
            exit(1);                                                                        \
        }                                                                                   \
    } while (0)

// The fields are stated by name, and the rest are zero.
#define CALL(function, ...)                                                 \
    const function##_args args = {.struct_size = sizeof args, __VA_ARGS__}; \
    memset(out, 0, sizeof out);                                             \
    REQUIRE(function(cpu, &args, NULL) == FG_OK)
#define CALL_AND_QUERY(function, ...)                 \
    CALL(function, __VA_ARGS__);                      \
    fg_plan_info plan = {.struct_size = sizeof plan}; \
    REQUIRE(function##_query(cpu, &args, &plan) == FG_OK && strcmp(plan.path, "cpu") == 0)

enum { K = 32, BF16_ONE = 0x3F80 };

static fg_context* cpu;
static const uint16_t bf16_one = BF16_ONE;
static const float zero = 0, half = 0.5f;
static const int32_t integers[] = {0, 1, 2, 3};
static float out[64];

// Row-major. An extent of 0 ends the shape.
static fg_tensor packed(const void* data, uint32_t dtype, int64_t a, int64_t b, int64_t c) {
    const uint32_t rank = c ? 3 : b ? 2 : 1;
    return (fg_tensor){data, dtype, rank, {a, b, c}, {(b ? b : 1) * (c ? c : 1), c ? c : 1, 1}};
}

// One value throughout.
static fg_tensor all(const void* value, uint32_t dtype, int64_t a, int64_t b, int64_t c) {
    fg_tensor tensor = packed(value, dtype, a, b, c);
    memset(tensor.strides, 0, sizeof tensor.strides);
    return tensor;
}

static fg_tensor result(int64_t a, int64_t b, int64_t c) { return packed(out, FG_F32, a, b, c); }
static fg_tensor ones(int64_t a, int64_t b, int64_t c) { return all(&bf16_one, FG_BF16, a, b, c); }

static int is_near(float found, float expected) { return found > expected - 1e-3f && found < expected + 1e-3f; }

static void settings(void) {
    {
        CALL(fg_gemm, .options.flags = FG_UNSPLIT_K, .a.data = ones(1, K, 0), .b.data = ones(1, K, 0),
             .d = result(1, 1, 0), .alpha = 0.25f);
        REQUIRE(out[0] == K / 4);
    }
    {
        uint8_t code, scale;
        int32_t clamped;
        CALL(fg_gemm, .a.data = ones(1, K, 0), .b.data = ones(1, K, 0), .d = packed(&code, FG_E4M3, 1, 1, 0),
             .d_scales = packed(&scale, FG_UE8M0, 1, 1, 0), .clamp = 7,
             .clamped_count = packed(&clamped, FG_I32, 1, 0, 0));
        REQUIRE(code == 0x7E && scale == 127 - 6 && clamped == 1);
    }
    {
        const int64_t ids[] = {1, -1};
        const float matrices[] = {1, 2};
        const uint8_t code = 0x38;
        CALL(fg_linear, .a = ones(1, K, 0), .ids = packed(ids, FG_I64, 1, 2, 0), .d = result(1, 2, 1), .weight_only = 1,
             .b = {all(&code, FG_E4M3, 2, 1, K), packed(matrices, FG_F32, 2, 1, 1), FG_WHOLE, FG_WHOLE, 0, {0}, NULL});
        REQUIRE(out[0] == 2 * K && out[1] == 0 && fg_last_needed_workspace() == 0);
    }
}

static void formats(void) {
    // AWQ's words hold eight rows, of which row 1 is the fifth. Less its zero point, that one is 5 throughout.
    const uint32_t word = 0x00070000, zero_points = 0x00020000;
    const fg_operand_extension more = {.struct_size = sizeof more, .zero_points = all(&zero_points, FG_U4X8, 1, 1, 0)};
    uint32_t codes[8][K / 8];
    const fg_operand awq = {.data = all(&word, FG_U4X8, 1, K, 0),
                            .scales = all(&half, FG_F32, 8, 1, 0),
                            .block_rows = 1,
                            .block_k = K,
                            .packing = FG_PACKING_AWQ,
                            .extension = &more};
    fg_operand repacked = awq;
    repacked.data = packed(codes, FG_U4X8, 8, K / 8, 0), repacked.packing = FG_PACKING_AWQ_V1;
    {
        CALL(fg_repack, .input = awq, .output = {.data = repacked.data, .packing = FG_PACKING_AWQ_V1});
        REQUIRE(codes[1][K / 8 - 1] == 0x77777777 && codes[4][0] == 0);
    }
    {
        CALL_AND_QUERY(fg_linear, .a = ones(1, K, 0), .b = repacked, .d = result(1, 8, 0));
        REQUIRE(out[1] == 2.5f * K && out[4] == 0);
    }
    {
        // A scale of 1 in FP16, and codes of 9 and 10, from which 8 is taken.
        uint8_t block[18] = {0x00, 0x3C};
        memset(block + 2, 0xA9, 16);
        CALL(fg_dequantize, .input.data = packed(block, FG_GGUF_Q4_0, 1, K, 0), .values = result(1, K, 0));
        REQUIRE(out[0] == 1 && out[16] == 2);
    }
}

static void layers(void) {
    const fg_swiglu squared = {.kind = FG_ACTIVATION_RELU2};
    {
        CALL_AND_QUERY(fg_mlp, .tokens.data = ones(1, K, 0), .gate_up.data = ones(1, K, 0), .down.data = ones(K, 1, 0),
                       .output = result(1, K, 0), .activation = squared);
        REQUIRE(out[K - 1] == K * K);
    }
    {
        const float logits[] = {-1, 0, -2};
        int32_t id;
        CALL_AND_QUERY(fg_choose_experts,
                       .router = {.logits = packed(logits, FG_F32, 1, 3, 0), .scoring = FG_SCORING_SIGMOID, .scale = 3},
                       .ids = packed(&id, FG_I32, 1, 1, 0), .weights = result(1, 1, 0));
        REQUIRE(id == 1 && out[0] == 1.5f);
    }
    {
        uint16_t rows[2];
        CALL(fg_moe_gather, .tokens.data = ones(1, 1, 0), .sources = packed(integers, FG_I32, 2, 0, 0),
             .rows.data = packed(rows, FG_BF16, 2, 1, 0));
        REQUIRE(rows[0] == BF16_ONE && rows[1] == 0);
    }
    {
        uint16_t hidden;
        CALL(fg_activate, .gate_up = all(&half, FG_F32, 1, 1, 0), .hidden.data = packed(&hidden, FG_BF16, 1, 1, 0),
             .activation = squared);
        REQUIRE(hidden == 0x3E80);
    }
    {
        CALL(fg_activate_backward, .gate_up = ones(1, 1, 0), .hidden_gradient = ones(1, 1, 0),
             .gate_up_gradient = result(1, 1, 0), .activation = squared);
        REQUIRE(out[0] == 2);
    }
}

// With weights of zero, each new mix is even.
static void hyper_connection(void) {
    uint16_t streams[4][K], y[K];
    CALL_AND_QUERY(fg_hyper_connection, .x = ones(1, K, 0), .residual = ones(1, 4, K),
                   .post_mix = all(&zero, FG_F32, 1, 4, 0), .comb_mix = all(&half, FG_F32, 1, 4, 4),
                   .weights = all(&zero, FG_F32, 24, 4 * K, 0), .mix_scales = all(&half, FG_F32, 3, 0, 0),
                   .mix_biases = all(&zero, FG_F32, 24, 0, 0), .norm_weights = ones(K, 0, 0),
                   .new_residual = packed(streams, FG_BF16, 1, 4, K), .new_post_mix = result(1, 4, 0),
                   .new_comb_mix = packed(out + 4, FG_F32, 1, 4, 4), .y = packed(y, FG_BF16, 1, K, 0), .post_scale = 2,
                   .sinkhorn_iterations = 1, .y_scale = 1);
    REQUIRE(streams[3][0] == 0x4000 && y[0] == BF16_ONE && is_near(out[0], 1) && is_near(out[4], 0.25f));
}

int main(void) {
    const fg_context_args args = {.struct_size = sizeof args, .backend = FG_BACKEND_CPU};
    REQUIRE(fg_context_create(&args, &cpu) == FG_OK);
    settings();
    formats();
    layers();
    hyper_connection();
    fg_context_destroy(cpu);
    puts("ok");
    return 0;
}
