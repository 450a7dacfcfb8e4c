//! The CUDA source that follows from the catalogue.

use crate::catalog::auxiliary::{AUXILIARY_THREADS, Auxiliary, PORTABLE_HEADS};
use crate::catalog::format::{Format, GgufBlocks};
use crate::catalog::kernel::{Family, Kernel};
use crate::catalog::memory::{CONTROL_BYTES, MAX_STAGES};
use crate::catalog::program::Program;

pub fn entry_point(program: Program) -> String {
    match program {
        Program::Product(kernel, variant) => {
            format!("#define VARIANT {}\n{}", variant.names().1, product_entry(&kernel, &program.name()))
        }
        Program::Auxiliary(kernel) => auxiliary_entry(kernel),
    }
}

fn auxiliary_entry(kernel: Auxiliary) -> String {
    let (name, bytes, threads) = (kernel.name(), kernel.shared_bytes(), kernel.threads());
    let bounds = match kernel {
        Auxiliary::IndexerLogits { columns: 64, .. } | Auxiliary::PortableLogits => ", 2",
        Auxiliary::QuantizeTiles { fp32: true } => ", 2",
        Auxiliary::QuantizeTiles { fp32: false } => ", 3",
        // Left to itself, ptxas spills on sm_100 and sm_120 to fit more blocks.
        Auxiliary::QuantizeBlocks => ", 4",
        Auxiliary::Restage => ", 3",
        Auxiliary::QuantizeGroups | Auxiliary::Combine { rescales: true } => ", 2",
        _ => "",
    };
    let signature = format!("extern \"C\" __global__ __launch_bounds__({threads}{bounds}) void fg_{name}");
    let plain = |folder, params| (format!("{folder}/{name}"), name.clone(), params, "0");
    let (header, function, params, shared) = match kernel {
        Auxiliary::IndexerLogits { columns, heads } => {
            return format!(
                "#include \"indexer/logits.cuh\"
                 using Shape = IndexerShape<{columns}, {heads}>;
                 static_assert(Shape::BYTES == {bytes} && 32 * Shape::CONSUMER_WARPS + 128 == {threads});
                 {signature}(const __grid_constant__ Indexer params, const __grid_constant__ IndexerMaps maps) {{
                     indexer_logits<Shape>(params, maps);
                 }}"
            );
        }
        Auxiliary::PortableLogits => {
            return format!(
                "#include \"portable/logits.cuh\"
                 static_assert(PortableLogits::HEADS == {PORTABLE_HEADS});
                 {signature}(const __grid_constant__ Indexer params, const __grid_constant__ IndexerKeys keys) {{
                     portable_logits(params, keys);
                 }}"
            );
        }
        Auxiliary::Prenorm { vector } => {
            ("prenorm/prenorm".to_owned(), format!("prenorm<{vector}>"), "Prenorm", "PrenormWarp::SHARED_BYTES")
        }
        Auxiliary::QuantizeTiles { fp32 } => {
            ("quantize/quantize_tiles".to_owned(), format!("quantize_tiles<{fp32}>"), "Cast", "0")
        }
        Auxiliary::Restage => {
            return format!(
                "#include \"staging/restage.cuh\"
                 {signature}(const __grid_constant__ Restage params, const __grid_constant__ Maps maps) {{
                     restage(params, maps);
                 }}"
            );
        }
        Auxiliary::AddPartials => plain("staging", "PartialSums"),
        Auxiliary::Route => ("moe/route".to_owned(), name.clone(), "Route", &*bytes.to_string()),
        Auxiliary::Gather => plain("moe", "Gather"),
        Auxiliary::Activate => plain("moe", "Activate"),
        Auxiliary::Combine { rescales } => ("moe/combine".to_owned(), format!("combine<{rescales}>"), "Combine", "0"),
        Auxiliary::QuantizeGroups => plain("quantize", "GroupCast"),
        Auxiliary::CutRequests => plain("indexer", "IndexerCuts"),
        Auxiliary::QuantizeRows
        | Auxiliary::QuantizeBlocks
        | Auxiliary::FitRows
        | Auxiliary::Dequantize
        | Auxiliary::ConvertScales
        | Auxiliary::RepackFp4
        | Auxiliary::RoundTokens => plain("quantize", "Cast"),
    };
    format!(
        "#include \"{header}.cuh\"
         static_assert(AUXILIARY_THREADS == {AUXILIARY_THREADS} && {shared} == {bytes});
         {signature}(const __grid_constant__ {params} params) {{ {function}(params); }}"
    )
}

fn product_entry(kernel: &Kernel, name: &str) -> String {
    let signature =
        format!("extern \"C\" __global__ __launch_bounds__({}, {}) void fg_{name}", kernel.threads(), kernel.resident);
    let (warpgroups, width) = (kernel.warpgroups(), kernel.mma_width());
    let format = match kernel.format {
        Format::Scaled { weight_rows, block_k } => format!("ScaledE4m3<{weight_rows}, {block_k}>"),
        Format::Fp4 { block_k } => format!("Fp4Weights<{block_k}>"),
        Format::SixteenBit => "SixteenBit".to_owned(),
        Format::Gguf(blocks) => {
            let block = if blocks == GgufBlocks::Q8 { "Q8Block" } else { "Mxfp4Block" };
            format!("GgufWeights<{block}, {}>", if kernel.rounds_tokens() { 4 } else { 2 })
        }
    };
    match kernel.family {
        Family::Portable => portable_entry(kernel, &signature, &format),
        Family::Narrow => {
            hopper_entry(kernel, &signature, &["sm90/narrow"], &format!("Narrow<{format}, {width}, {warpgroups}>"))
        }
        Family::Wide => {
            let (math, helper) = register_split(kernel);
            let math_type = format!("Wide<{format}, {warpgroups}, {width}, {}, {math}, {helper}>", kernel.pieces());
            hopper_entry(kernel, &signature, &["sm90/wide"], &math_type)
        }
        Family::Mixed | Family::Gated => {
            let (is_gated, (math, helper)) = (kernel.family == Family::Gated, mixed_register_split(kernel));
            let (header, store) = if is_gated {
                ("sm90/mixed/gated_store", "GatedStore")
            } else {
                ("sm90/mixed/product_store", "ProductStore")
            };
            let shape = format!("MixedShape<{format}, {width}, {}, {}, {is_gated}>", kernel.columns, 4 * warpgroups);
            hopper_entry(
                kernel,
                &signature,
                &["sm90/mixed/mixed", header],
                &format!("MixedInput<{shape}, {store}, {math}, {helper}>"),
            )
        }
    }
}

fn portable_entry(kernel: &Kernel, signature: &str, format: &str) -> String {
    let (header, sums, format) = match kernel.format {
        // This format's schedule has the groups along K.
        Format::Scaled { .. } if kernel.k_warps() == 1 => ("scaled", "ScaledAccumulator", "ScaledE4m3<1, 128>"),
        Format::Scaled { .. } | Format::Fp4 { .. } => ("scaled", "ScaledAccumulator", format),
        Format::SixteenBit => ("sixteen_bit", "SixteenBitAccumulator", format),
        Format::Gguf(_) => ("gguf", "GgufAccumulator", format),
    };
    let counts = [kernel.rows, kernel.columns, kernel.depth(), kernel.k_warps(), kernel.weight_warps()];
    format!(
        "#include \"portable/portable.cuh\"
         #include \"portable/{header}_accumulator.cuh\"
         using Shape = PortableShape<{format}, {}>;
         static_assert(Shape::MAX_STAGES == {} && Shape::ELEMENTS == {} && PORTABLE_THREADS == {});
         static_assert(Shape::Weights::BYTES == {} && Shape::Tokens::ROW_BYTES == {});
         {signature}(const __grid_constant__ Params params) {{ run_portable_kernel<Shape, {sums}>(params); }}",
        counts.map(|count| count.to_string()).join(", "),
        kernel.most_portable_stages(),
        kernel.stage_elements(),
        kernel.threads(),
        kernel.weight_panel_bytes(),
        kernel.token_row_bytes()
    )
}

fn mixed_register_split(kernel: &Kernel) -> (u32, u32) {
    match (kernel.warpgroups(), kernel.resident, kernel.rows) {
        (2, 2, 32..) => (88, 40),
        (2, 2, _) if kernel.columns == 256 => (88, 40),
        (2, 2, _) if kernel.format.is_fp4() => (72, 56),
        (2, 1, 128..) => (216, 40),
        (2, 1, _) if kernel.columns == 256 => (208, 48),
        (2, 1, _) => (192, 64),
        (4, _, 32..) => (96, 48),
        _ => (0, 0),
    }
}

/// Registers for each math and each helper thread of a wide kernel; zeros where an equal share is enough.
fn register_split(kernel: &Kernel) -> (u32, u32) {
    match kernel.warpgroups() {
        // These have no products to hold beside their sums, but more ways to load.
        2 if kernel.format == Format::SixteenBit && (129..=192).contains(&kernel.columns) => (216, 72),
        3 if kernel.format == Format::SixteenBit => (144, 80),
        2 if kernel.format == Format::SixteenBit && kernel.columns <= 128 => (0, 0),
        2 if kernel.columns > 96 => (232, 40),
        3 if kernel.columns > 64 => (160, 32),
        _ => (0, 0),
    }
}

fn hopper_entry(kernel: &Kernel, signature: &str, headers: &[&str], math_type: &str) -> String {
    let includes: String = headers.iter().map(|header| format!("#include \"{header}.cuh\"\n")).collect();
    let scratch = match kernel.family {
        Family::Wide => {
            let slab = format!("SlabStore<{}>", kernel.mma_width());
            let [halves, floats] = [false, true].map(|is_fp32| kernel.store_box_columns(is_fp32));
            format!(
                "{slab}::BOX_COLUMNS == {halves} && {slab}::FLOAT_BOX_COLUMNS == {floats} && Mainloop::CONSUMER_WARPS * {slab}::BYTES"
            )
        }
        Family::Mixed | Family::Gated => "Mainloop::Store::UNSPLIT_BYTES".to_owned(),
        _ => "Mainloop::Sum::FRAGMENTS * Mainloop::Sum::FRAGMENT_BYTES".to_owned(),
    };
    format!(
        "{includes}using Mainloop = {math_type};
         static_assert(control::BYTES == {CONTROL_BYTES} && control::MAX_STAGES == {MAX_STAGES});
         static_assert(Mainloop::TOKENS_BY_TMA == {} && Mainloop::STAGE_BYTES == {} && Mainloop::SCALE_BYTES == {} && {scratch} == {});
         {signature}(const __grid_constant__ Params params, const __grid_constant__ Maps maps) {{
             run_sm90_kernel<Mainloop>(maps, params);
         }}",
        kernel.has_token_map(),
        kernel.stage_bytes(),
        kernel.scale_bytes(),
        kernel.scratch_bytes(1)
    )
}
