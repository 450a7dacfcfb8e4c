//! The CUDA source that follows from the catalogue.

use crate::catalog::auxiliary::{AUXILIARY_THREADS, Auxiliary};
use crate::catalog::format::Format;
use crate::catalog::kernel::{Family, KERNELS, Kernel};
use crate::catalog::memory::{CONTROL_BYTES, MAX_STAGES};
use crate::catalog::params::LAYOUTS;
use crate::headers::Header;

/// The name and source of each kernel: those for products, then the others.
pub fn entry_points() -> Vec<(String, String)> {
    let products = KERNELS.iter().map(|kernel| (kernel.to_string(), product_entry(kernel)));
    products.chain(Auxiliary::all().map(|kernel| (kernel.name(), auxiliary_entry(kernel)))).collect()
}

fn auxiliary_entry(kernel: Auxiliary) -> String {
    let (name, bytes, threads) = (kernel.name(), kernel.shared_bytes(), kernel.threads());
    let bounds = if matches!(kernel, Auxiliary::IndexerLogits { columns: 64, .. }) { ", 2" } else { "" };
    let signature = format!("extern \"C\" __global__ __launch_bounds__({threads}{bounds}) void fg_{name}");
    let plain = |folder, params| (format!("{folder}/{name}"), name.clone(), params, "0");
    let (header, function, params, shared) = match kernel {
        Auxiliary::IndexerLogits { columns, heads } => {
            return format!(
                "#include \"indexer/logits.cuh\"
                 using Shape = IndexerShape<{columns}, {heads}>;
                 static_assert(Shape::BYTES == {bytes} && 32 * Shape::MATH_WARPS + 128 == {threads});
                 {signature}(const __grid_constant__ Indexer params, const __grid_constant__ IndexerMaps maps) {{
                     indexer_logits<Shape>(params, maps);
                 }}"
            );
        }
        Auxiliary::Prenorm { vector } => {
            ("prenorm/prenorm".to_owned(), format!("prenorm<{vector}>"), "Prenorm", "PrenormWarp::SHARED_BYTES")
        }
        Auxiliary::Repack => {
            return format!(
                "#include \"staging/repack.cuh\"
                 {signature}(const __grid_constant__ Repack params, const __grid_constant__ Maps maps) {{
                     repack(params, maps);
                 }}"
            );
        }
        Auxiliary::AddPartials => plain("staging", "PartialSums"),
        Auxiliary::Route => ("moe/route".to_owned(), name.clone(), "Route", &*bytes.to_string()),
        Auxiliary::Gather => plain("moe", "Gather"),
        Auxiliary::Activate => plain("moe", "Activate"),
        Auxiliary::Combine => plain("moe", "Combine"),
        Auxiliary::CutRequests => plain("indexer", "IndexerCuts"),
        _ => plain("quantize", "Cast"),
    };
    format!(
        "#include \"{header}.cuh\"
         static_assert(AUXILIARY_THREADS == {AUXILIARY_THREADS} && {shared} == {bytes});
         {signature}(const __grid_constant__ {params} params) {{ {function}(params); }}"
    )
}

fn product_entry(kernel: &Kernel) -> String {
    let signature = format!(
        "extern \"C\" __global__ __launch_bounds__({}, {}) void fg_{kernel}",
        kernel.threads(),
        kernel.resident
    );
    let (warpgroups, width) = (kernel.warpgroups(), kernel.mma_width());
    let format = match kernel.format {
        Format::Scaled { weight_rows, block_k } => format!("ScaledE4m3<{weight_rows}, {block_k}>"),
        Format::Fp4 { block_k } => format!("Fp4Weights<{block_k}>"),
        Format::Halves => "Halves".to_owned(),
    };
    match kernel.family {
        Family::General => format!(
            "#include \"general/general.cuh\"
             using Math = General<{format}>;
             static_assert(Math::SIDE == {} && Math::SIDE == {});
             {signature}(const __grid_constant__ Params params) {{ Math::run(params); }}",
            kernel.rows, kernel.columns
        ),
        Family::Narrow => {
            hopper_entry(kernel, &signature, &["hopper/narrow"], &format!("Narrow<{format}, {width}, {warpgroups}>"))
        }
        Family::Wide => {
            let (math, helper) = register_split(kernel);
            let math_type = format!("Wide<{format}, {warpgroups}, {width}, {}, {math}, {helper}>", kernel.pieces());
            hopper_entry(kernel, &signature, &["hopper/wide"], &math_type)
        }
        Family::Fed | Family::Gated => {
            let (is_gated, (math, helper)) = (kernel.family == Family::Gated, fed_register_split(kernel));
            let (header, store) =
                if is_gated { ("fed/gated_store", "GatedStore") } else { ("fed/product_store", "ProductStore") };
            let shape = format!("FedShape<{format}, {width}, {}, {}, {is_gated}>", kernel.columns, 4 * warpgroups);
            hopper_entry(kernel, &signature, &["fed/fed", header], &format!("Fed<{shape}, {store}, {math}, {helper}>"))
        }
    }
}

fn fed_register_split(kernel: &Kernel) -> (u32, u32) {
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
        2 if kernel.format == Format::Halves && (129..=192).contains(&kernel.columns) => (216, 72),
        3 if kernel.format == Format::Halves => (144, 80),
        2 if kernel.format == Format::Halves && kernel.columns <= 128 => (0, 0),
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
                "{slab}::BOX_COLUMNS == {halves} && {slab}::FLOAT_BOX_COLUMNS == {floats} && Math::MATH_WARPS * {slab}::BYTES"
            )
        }
        Family::Fed | Family::Gated => "Math::Store::UNSPLIT_BYTES".to_owned(),
        _ => "Math::Sum::FRAGMENTS * Math::Sum::FRAGMENT_BYTES".to_owned(),
    };
    format!(
        "{includes}using Math = {math_type};
         static_assert(control::BYTES == {CONTROL_BYTES} && control::MAX_STAGES == {MAX_STAGES});
         static_assert(Math::TOKENS_BY_TMA == {} && Math::STAGE_BYTES == {} && Math::SCALE_BYTES == {} && {scratch} == {});
         {signature}(const __grid_constant__ Params params, const __grid_constant__ Maps maps) {{
             run_hopper_kernel<Math>(maps, params);
         }}",
        kernel.has_token_map(),
        kernel.stage_bytes(),
        kernel.scale_bytes(),
        kernel.scratch_bytes(1)
    )
}

/// For the structs that the headers declare.
pub fn layout_assertions(headers: &[Header]) -> String {
    let of_struct = |&(name, size, fields): &(&str, usize, &[(&str, usize)])| {
        let offsets =
            fields.iter().map(|(field, offset)| format!(" && __INTADDR__(&(({name}*)0)->{field}) == {offset}"));
        format!("\nstatic_assert(sizeof({name}) == {size}{});", offsets.collect::<String>())
    };
    let is_declared = |name: &str| headers.iter().any(|(_, text)| text.contains(&format!("\nstruct {name} {{")));
    LAYOUTS.iter().filter(|layout| is_declared(layout.0)).map(of_struct).collect()
}
