// What happens to a product's sums before they are converted and stored. src/cpu/product.rs does the same.
#pragma once
#include "formats/quad.cuh"
#include "formats/stochastic.cuh"
#include "params/product.cuh"
#include "schedule/tile.cuh"

enum Term : int { COLUMN_SCALES, BIAS, C };

// Each is rounded on its own. The compiler would fuse them in some kernels and not in others.
DEVICE void apply_term(float& sum, Term term, float value) {
    sum = term == COLUMN_SCALES ? __fmul_rn(sum, value) : __fadd_rn(sum, value);
}

// Every kernel keeps this order, so that those without a split agree bit for bit. A fragment is some of a thread's
// sums, with `for_each(change)` and `apply(view, term)`. If IS_LARGE, it gets only one copy of that code.
template <class Fragment>
DEVICE void apply_epilogue(const Epilogue& out, Fragment fragment) {
    if (out.alpha != 1) fragment.for_each([&](float& sum) { sum = __fmul_rn(sum, out.alpha); });
    if (out.alpha == 0) fragment.for_each([](float& sum) { sum = 0; });
#pragma unroll(Fragment::IS_LARGE ? 1 : 3)
    for (int term = COLUMN_SCALES; term <= (Fragment::TAKES_C ? C : BIAS); ++term) {
        const View& view = term == C ? out.c : term == BIAS ? out.bias : out.column_scales;
        if (view.base) fragment.apply(view, Term(term));
    }
}

// The same four columns of ROWS rows. Several rows have one place, and so take only what goes by column.
template <int ROWS, bool IS_OUTPUT>
struct Quads {
    static constexpr bool IS_LARGE = false, TAKES_C = IS_OUTPUT;
    const Epilogue& out;
    float4* quads;
    QuadPlace at;

    template <class Change>
    DEVICE void for_each(Change change) {
#pragma unroll
        for (int i = 0; i < ROWS; ++i) change(quads[i].x), change(quads[i].y), change(quads[i].z), change(quads[i].w);
    }

    DEVICE void apply(const View& view, Term term) {
        if (term == C) at.column = out.gaps.place(at.column);
        const float4 values = load_quad(view, at, IS_OUTPUT && out.vector);
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            apply_term(quads[i].x, term, values.x), apply_term(quads[i].y, term, values.y);
            apply_term(quads[i].z, term, values.z), apply_term(quads[i].w, term, values.w);
        }
    }
};

DEVICE QuadPlace place_in_tile(const Tile& tile, int n, int row, int column) {
    return {tile.batch, tile.m0 + row, tile.n0 + column, row < tile.rows ? n - tile.n0 - column : 0};
}

// The way to memory that takes any output.
DEVICE void finish_quad(const Epilogue& out, QuadPlace at, float4 sum) {
    if (at.count <= 0) return;
    apply_epilogue(out, Quads<1, true>{out, &sum, at});
    if (out.rounds_stochastically) {
        const auto in_bf16 = [&](float value, int i) { return rounded_stochastically<7>(value, at.column + i); };
        sum = {in_bf16(sum.x, 0), in_bf16(sum.y, 1), in_bf16(sum.z, 2), in_bf16(sum.w, 3)};
    }
    at.column = out.gaps.place(at.column);
    store_quad(out.d, at, out.vector, sum);
}
