// The C++ wrapper turns each status into its own exception.
#include <algorithm>
#include <ferrogemm.hpp>
#include <iostream>
#include <vector>

namespace fg = ferrogemm;

template <class Expected, class Call>
static bool throws(const std::string& words, Call call) {
    try {
        call();
    } catch (const Expected& error) {
        return std::string(error.what()).find(words) != std::string::npos;
    }
    return false;
}

// Quantises two rows, multiplies the second as a group of its own, and reads everything back.
static bool other_operations_work() {
    const auto cpu = fg::Context::cpu();
    float values[2] = {448, -896}, scales[2], restored[2], d[2] = {7, 7};
    uint8_t codes[2], exponents[2];
    const int32_t ids[2] = {-1, 0}, count = 1;
    const auto tokens = fg::operand(fg::tensor(codes, FG_E4M3, {2, 1}), fg::tensor(scales, FG_F32, {2, 1}));
    const auto first = fg::operand(fg::tensor(codes, FG_E4M3, {1, 1, 1}), fg::tensor(scales, FG_F32, {1, 1, 1}));
    cpu.run(fg::Quantize(fg::tensor(values, FG_F32, {2, 1}), tokens));
    cpu.run(fg::Dequantize(tokens, fg::tensor(restored, FG_F32, {2, 1})));
    cpu.run(fg::ConvertScales(tokens.scales, fg::tensor(exponents, FG_UE8M0, {2, 1})));
    cpu.run(fg::GroupedGemm(tokens, first, fg::tensor(d, FG_F32, {2, 1}), fg::tensor(ids, FG_I32, {2}), FG_LAYOUT_IDS));
    const bool grouped = d[0] == 7 && d[1] == -896 * 448;
    const fg::MaskedGemm masked(first, first, fg::tensor(d, FG_F32, {1, 1, 1}), fg::tensor(&count, FG_I32, {1}));
    cpu.run(masked);
    return grouped && cpu.supports(masked) && d[0] == 448 * 448 && restored[1] == -896 && exponents[1] == 128;
}

static bool alpha_is_one_until_it_is_set() {
    const uint16_t one = 0x3F80;
    const auto ones = fg::operand(fg::tensor(&one, FG_BF16, {1, 6}, {0, 0}));
    float d;
    fg::Gemm gemm(ones, ones, fg::tensor(&d, FG_F32, {1, 1}));
    const auto result = [&](float alpha, bool has_alpha) {
        gemm.alpha = alpha, gemm.has_alpha = has_alpha;
        return fg::Context::cpu().run(gemm), d;
    };
    return result(0, false) == 6 && result(0.5f, false) == 3 && result(0, true) == 0;
}

// Everything is 1, so each result is a count.
static bool training_and_indexer_operations_work() {
    const auto cpu = fg::Context::cpu();
    const uint16_t one = 0x3F80;
    const std::vector<uint8_t> codes(16 * 32, 0x38);
    const float scale = 1;
    const int32_t sizes[2] = {3, 2}, page = 0;
    int32_t cuts[4];
    float d[2], thin, squares, logits[4];
    const auto ones = fg::tensor(&one, FG_BF16, {1, 5}, {0, 0});
    const auto floats = [&](const auto& shape) {
        fg_tensor all = fg::tensor(&scale, FG_F32, shape);
        std::fill_n(all.strides, 4, 0);
        return all;
    };
    const int64_t row[] = {1, 5}, keys[] = {16}, paged_keys[] = {1, 16}, heads[] = {1, 1}, paged_heads[] = {1, 1, 1};
    cpu.run(fg::KGroupedGemm(fg::operand(ones), fg::operand(ones), fg::tensor(d, FG_F32, {2, 1, 1}),
                             fg::tensor(sizes, FG_I32, {2}), FG_LAYOUT_SIZES));
    cpu.run(fg::PrenormGemm(ones, floats(row), fg::tensor(&thin, FG_F32, {1, 1}), fg::tensor(&squares, FG_F32, {1})));
    cpu.run(fg::IndexerLogits(fg::tensor(codes.data(), FG_E4M3, {1, 1, 32}),
                              fg::tensor(codes.data(), FG_E4M3, {16, 32}), floats(keys), floats(heads),
                              fg::tensor(sizes, FG_I32, {1}), fg::tensor(logits, FG_F32, {1, 2})));
    const auto lengths = fg::tensor(sizes, FG_I32, {1, 1});
    cpu.run(fg::IndexerSchedule(lengths, fg::tensor(cuts, FG_I32, {2, 2})));
    cpu.run(fg::PagedIndexerLogits(fg::tensor(codes.data(), FG_E4M3, {1, 1, 1, 32}),
                                   fg::tensor(codes.data(), FG_E4M3, {1, 16, 32}), floats(paged_keys),
                                   floats(paged_heads), lengths, fg::tensor(&page, FG_I32, {1, 1}),
                                   fg::tensor(logits + 2, FG_F32, {1, 1, 2})));
    return d[0] == 3 && d[1] == 2 && thin == 5 && squares == 5 && cuts[2] == 1 &&
           std::count(logits, logits + 4, 32.0f) == 4;
}

// One token and one expert, all of ones. With a limit of 32, silu is 32 and up is 32.
static bool layers_work() {
    const auto cpu = fg::Context::cpu();
    const std::vector<uint8_t> codes(2 * 32, 0x22);
    const uint8_t unit = 127;
    const uint16_t one = 0x3F80;
    const int64_t ids[2] = {-1, 0};
    const float shares[2] = {9, 0.5f};
    int32_t offsets[2], sources[2], places[2];
    uint16_t hidden[2];
    float sum, combined, output[64];
    const auto token = fg::tensor(&one, FG_BF16, {1, 64}, {0, 0});
    const auto fp4 =
        fg::operand(fg::tensor(codes.data(), FG_E2M1, {1, 64}), fg::tensor(&unit, FG_UE8M0, {1, 2}, {0, 0}));
    uint8_t stored[32];
    fg::Linear linear(token, fp4, fg::tensor(&sum, FG_F32, {1, 1}));
    linear.b.data = fg::tensor(stored, FG_E2M1, {1, 64}), linear.b.packing = FG_PACKING_FP4_V1;
    cpu.run(fg::RepackFp4(fp4.data, linear.b.data));
    linear.power_of_two_scales = 1;
    cpu.run(linear);

    const auto gate_up = fg::operand(fg::tensor(&one, FG_BF16, {1, 2, 64}, {0, 0, 0}));
    const auto down = fg::operand(fg::tensor(&one, FG_BF16, {1, 64, 1}, {0, 0, 0}));
    fg::Moe moe(fg::operand(token), fg::tensor(ids, FG_I64, {1, 2}), fg::tensor(shares, FG_F32, {1, 2}), gate_up, down,
                fg::tensor(output, FG_F32, {1, 64}));
    moe.activation.limit = 32;
    cpu.run(moe);

    const fg::MoeRoute route(moe.ids, fg::tensor(offsets, FG_I32, {2}), fg::tensor(sources, FG_I32, {2}),
                             fg::tensor(places, FG_I32, {1, 2}));
    fg::MoeGateUp first(moe.tokens, gate_up, route.offsets, fg::operand(fg::tensor(hidden, FG_BF16, {2, 1})));
    first.sources = route.sources;
    cpu.run(route), cpu.run(first);
    cpu.run(fg::MoeCombine(first.hidden.data, route.places, fg::tensor(&combined, FG_F32, {1, 1})));
    float logits[] = {0, 2, 1}, dense[64] = {};
    fg_router router{};
    router.logits = fg::tensor(logits, FG_F32, {1, 3});
    cpu.run(fg::ChooseExperts(router, moe.ids, moe.weights));
    cpu.run(fg::Mlp(moe.tokens, fg::operand(fg::tensor(&one, FG_BF16, {2, 64}, {0, 0})),
                    fg::operand(fg::tensor(&one, FG_BF16, {64, 1}, {0, 0})), fg::tensor(dense, FG_F32, {1, 64})));
    return ids[0] == 1 && ids[1] == 2 && dense[63] == 64 * 64 && sum == 64 &&
           std::count(output, output + 64, 512.0f) == 64 && combined == 64 * 64 && cpu.supports(moe) &&
           cpu.supports(linear) && cpu.supports(first);
}

int main() {
    auto first = fg::Context::model("h100");
    const auto model = std::move(first);
    const auto scales = fg::tensor(nullptr, FG_F32, {1, 2});
    fg::Gemm gemm(fg::operand(fg::tensor(nullptr, FG_E4M3, {1, 256}), scales),
                  fg::operand(fg::tensor(nullptr, FG_E4M3, {64, 256}, {512, 1}), scales),
                  fg::tensor(nullptr, FG_BF16, {1, 64}));

    bool ok = model.supports(gemm) && model.explain(gemm).workspace_bytes == 0 && model.info().sm_count == 132;
    ok = ok && throws<fg::InvalidArgumentError>("d is a null pointer", [&] { fg::Context::cpu().run(gemm); });
    ok = ok && other_operations_work() && training_and_indexer_operations_work() && layers_work();
    ok = ok && alpha_is_one_until_it_is_set();
    gemm.b.block_k = 48;
    ok = ok && !model.supports(gemm) && throws<fg::UnsupportedError>("48x48", [&] { model.explain(gemm); });
    ok = ok && throws<fg::Error>("h900", [] { fg::Context::model("h900"); });
    std::cout << (ok ? "ok" : "failed") << '\n';
    return !ok;
}
