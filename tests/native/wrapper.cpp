// The C++ wrapper turns each status into its own exception.
#include <ferrogemm.hpp>
#include <iostream>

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

int main() {
    auto first = fg::Context::model("h100");
    const auto model = std::move(first);
    const auto scales = fg::tensor(nullptr, FG_F32, {1, 2});
    fg::Gemm gemm(fg::operand(fg::tensor(nullptr, FG_E4M3, {1, 256}), scales),
                  fg::operand(fg::tensor(nullptr, FG_E4M3, {64, 256}, {512, 1}), scales),
                  fg::tensor(nullptr, FG_BF16, {1, 64}));

    bool ok = model.supports(gemm) && model.explain(gemm).workspace_bytes == 0 && model.info().sm_count == 132;
    ok = ok && throws<fg::InvalidArgumentError>("d is a null pointer", [&] { fg::Context::cpu().run(gemm); });
    ok = ok && other_operations_work();
    gemm.b.block_k = 48;
    ok = ok && !model.supports(gemm) && throws<fg::UnsupportedError>("128x48", [&] { model.explain(gemm); });
    ok = ok && throws<fg::Error>("h900", [] { fg::Context::model("h900"); });
    std::cout << (ok ? "ok" : "failed") << '\n';
    return !ok;
}
