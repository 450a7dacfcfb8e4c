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
    cpu.run(fg::GroupedGemm(tokens, first, fg::tensor(d, FG_F32, {2, 1}), fg::tensor(ids, FG_I32, {2}), FG_ROW_IDS));
    const bool grouped = d[0] == 7 && d[1] == -896 * 448;
    const fg::MaskedGemm masked(first, first, fg::tensor(d, FG_F32, {1, 1, 1}), fg::tensor(&count, FG_I32, {1}));
    cpu.run(masked);
    return grouped && cpu.supports(masked) && d[0] == 448 * 448 && restored[1] == -896 && exponents[1] == 128;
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
                             fg::tensor(sizes, FG_I32, {2}), FG_ROW_SIZES));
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

int main() {
    auto first = fg::Context::model("h100");
    const auto model = std::move(first);
    const auto scales = fg::tensor(nullptr, FG_F32, {1, 2});
    fg::Gemm gemm(fg::operand(fg::tensor(nullptr, FG_E4M3, {1, 256}), scales),
                  fg::operand(fg::tensor(nullptr, FG_E4M3, {64, 256}, {512, 1}), scales),
                  fg::tensor(nullptr, FG_BF16, {1, 64}));

    bool ok = model.supports(gemm) && model.explain(gemm).workspace_bytes == 0 && model.info().sm_count == 132;
    ok = ok && throws<fg::InvalidArgumentError>("d is a null pointer", [&] { fg::Context::cpu().run(gemm); });
    ok = ok && other_operations_work() && training_and_indexer_operations_work();
    gemm.b.block_k = 48;
    ok = ok && !model.supports(gemm) && throws<fg::UnsupportedError>("48x48", [&] { model.explain(gemm); });
    ok = ok && throws<fg::Error>("h900", [] { fg::Context::model("h900"); });
    std::cout << (ok ? "ok" : "failed") << '\n';
    return !ok;
}
