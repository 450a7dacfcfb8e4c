//! The CUDA source of each portable kernel, for the build.

use super::kernels::{KERNELS, Kernel, THREADS};
use crate::source::{Source, format_type};
use crate::spec::formats::{Format, Kind};
use crate::spec::program::Shared;
use crate::spec::target::Needs;

pub fn sources() -> impl Iterator<Item = Source> {
    KERNELS.iter().filter(|kernel| kernel.compiled_as() == **kernel).map(source)
}

fn source(kernel: &Kernel) -> Source {
    let (headers, accumulator, needs): (&[_], _, _) = match kernel.format.kind() {
        Kind::ScaledE4m3 | Kind::Fp4 => (&["scaled_accumulator"], "ScaledAccumulator", Needs::Fp8IfPresent),
        Kind::SixteenBit => (&["sixteen_bit_accumulator"], "SixteenBitAccumulator", Needs::Any),
        Kind::WeightOnly(_) if kernel.is_gguf() => (&["gguf_accumulator"], "GgufAccumulator", Needs::Any),
        Kind::WeightOnly(_) => (&["decoded_loads", "sixteen_bit_accumulator"], "SixteenBitAccumulator", Needs::Any),
    };
    let includes =
        headers.iter().map(|header| format!("#include \"portable/{header}.cuh\"")).collect::<Vec<_>>().join("\n");
    // That format's schedule has the groups along K.
    let takes_k_groups = kernel.format.kind() == Kind::ScaledE4m3 && kernel.k_warps() == 1;
    let format = format_type(
        if takes_k_groups { Format::Rows128 } else { kernel.format },
        if kernel.rounds_tokens() { 4 } else { 2 },
    );
    // The warps that share the tile's columns. GGUF weights cost most to expand, so there each warp has fewer.
    let weight_warps = match kernel.rows {
        ..=16 => THREADS / 32 / kernel.k_warps(),
        rows if rows <= 32 || kernel.is_gguf() => 4,
        _ => 2,
    };
    let counts =
        [kernel.rows, kernel.columns, kernel.depth(), kernel.k_warps(), weight_warps].map(|count| count.to_string());
    let prelude = format!(
        "#include \"portable/portable.cuh\"
         {includes}
         using Shape = PortableShape<{format}, {}>;
         static_assert(Shape::MAX_STAGES == {} && Shape::ELEMENTS == {} && PORTABLE_THREADS == {THREADS});
         static_assert(Shape::Weights::BYTES == {} && Shape::Tokens::ROW_BYTES == {});",
        counts.join(", "),
        kernel.most_stages(),
        kernel.stage_elements(),
        kernel.weight_panel_bytes(),
        kernel.token_row_bytes()
    );
    let (params, product) =
        if kernel.decodes_any() { ("WeightOnlyParams", "params.product") } else { ("Params", "params") };
    let (bounds, call) =
        ((THREADS, Some(kernel.resident)), format!("run_portable_kernel<Shape, {accumulator}>({product})"));
    Source { name: kernel.to_string(), needs, shared: Shared::Stages, prelude, bounds, types: (params, None), call }
}
