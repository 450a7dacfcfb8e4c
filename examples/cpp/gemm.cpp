// A product with a bias on the CPU context, and the kernel that an H100 would use for it. For a GPU, make the context
// with Context::cuda, and pass device pointers and a stream.
//
//   c++ -std=c++17 gemm.cpp $(pkg-config --cflags --libs ferrogemm)
#include <ferrogemm.hpp>
#include <iostream>
#include <vector>

namespace fg = ferrogemm;

int main() try {
    constexpr int64_t m = 4, n = 128, k = 256;
    constexpr uint8_t e4m3_one = 0x38;
    const std::vector<uint8_t> a(m * k, e4m3_one), b(n * k, e4m3_one);
    const std::vector<float> a_scales(m * k / 128, 0.5f), b_scales(k / 128, 3.0f), bias(n, 1.0f);
    std::vector<float> d(m * n);

    fg::Gemm gemm(fg::operand(fg::tensor(a.data(), FG_E4M3, {m, k}), fg::tensor(a_scales.data(), FG_F32, {m, k / 128})),
                  fg::operand(fg::tensor(b.data(), FG_E4M3, {n, k}), fg::tensor(b_scales.data(), FG_F32, {1, k / 128})),
                  fg::tensor(d.data(), FG_F32, {m, n}));
    gemm.bias = fg::tensor(bias.data(), FG_F32, {n});

    fg::Context::cpu().run(gemm);
    std::cout << "D[0, 0] = " << d[0] << '\n';
    std::cout << "An H100 would run " << fg::Context::model("h100").explain(gemm).kernel << '\n';
    return d != std::vector<float>(m * n, k * 0.5f * 3.0f + 1.0f);
} catch (const fg::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
