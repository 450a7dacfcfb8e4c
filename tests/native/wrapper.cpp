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

int main() {
    auto first = fg::Context::model("h100");
    const auto model = std::move(first);
    const auto scales = fg::tensor(nullptr, FG_F32, {1, 2});
    fg::Gemm gemm(fg::operand(fg::tensor(nullptr, FG_E4M3, {1, 256}), scales),
                  fg::operand(fg::tensor(nullptr, FG_E4M3, {64, 256}, {512, 1}), scales),
                  fg::tensor(nullptr, FG_BF16, {1, 64}));

    bool ok = model.supports(gemm) && model.explain(gemm).workspace_bytes == 0 && model.info().sm_count == 132;
    ok = ok && throws<fg::InvalidArgumentError>("d is a null pointer", [&] { fg::Context::cpu().run(gemm); });
    gemm.b.block_k = 48;
    ok = ok && !model.supports(gemm) && throws<fg::UnsupportedError>("128x48", [&] { model.explain(gemm); });
    ok = ok && throws<fg::Error>("h900", [] { fg::Context::model("h900"); });
    std::cout << (ok ? "ok" : "failed") << '\n';
    return !ok;
}
