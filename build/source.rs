//! The CUDA source that follows from the catalogue.

use std::fs;
use std::path::Path;

use crate::Result;
use crate::catalog::cast::{CAST_KERNELS, CAST_THREADS};
use crate::catalog::kernel::{Family, KERNELS, Kernel};
use crate::catalog::memory::{CONTROL_BYTES, MAX_STAGES};
use crate::catalog::params::LAYOUTS;

/// Every header by the name it is included under, the generated one too.
pub fn headers(root: &Path) -> Result<Vec<(String, String)>> {
    let mut found = vec![("wgmma_widths.cuh".to_owned(), wgmma_widths())];
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.is_dir() {
                folders.push(path);
            } else if path.extension().is_some_and(|extension| extension == "cuh") {
                found.push((path.strip_prefix(root)?.display().to_string(), fs::read_to_string(&path)?));
            }
        }
    }
    found.sort();
    Ok(found)
}

/// The name and source of each kernel: those for products, then the casts.
pub fn entry_points() -> Vec<(String, String)> {
    let products = KERNELS.iter().map(|kernel| (kernel.to_string(), product_entry(kernel)));
    let casts = CAST_KERNELS.map(|name| (name.to_owned(), cast_entry(name)));
    products.chain(casts).map(|(name, source)| (name, source + &layout_assertions())).collect()
}

fn cast_entry(name: &str) -> String {
    format!(
        "#include \"quantize/{name}.cuh\"
         static_assert(CAST_THREADS == {CAST_THREADS});
         extern \"C\" __global__ __launch_bounds__(CAST_THREADS) void fg_{name}(const __grid_constant__ Cast cast) {{
             wait_for_prior_kernel();
             {name}(cast);
         }}"
    )
}

fn product_entry(kernel: &Kernel) -> String {
    let signature = format!(
        "extern \"C\" __global__ __launch_bounds__({}, {}) void fg_{kernel}",
        kernel.threads(),
        kernel.resident
    );
    let (warpgroups, width) = (kernel.warpgroups(), kernel.mma_width());
    match kernel.family {
        Family::General => format!(
            "#include \"general/general.cuh\"
             static_assert(General::SIDE == {} && General::SIDE == {});
             {signature}(const __grid_constant__ Params params) {{ run_general_kernel(params); }}",
            kernel.rows, kernel.columns
        ),
        Family::Narrow => hopper_entry(kernel, &signature, "narrow", &format!("Narrow<{width}, {warpgroups}>")),
        Family::Wide => {
            let (math, helper) = register_split(kernel);
            let math_type = format!("Wide<{warpgroups}, {width}, {}, {math}, {helper}>", kernel.pieces());
            hopper_entry(kernel, &signature, "wide", &math_type)
        }
    }
}

/// Registers for each math and each helper thread of a wide kernel; zeros where an equal share is enough.
fn register_split(kernel: &Kernel) -> (u32, u32) {
    match kernel.warpgroups() {
        2 if kernel.columns > 96 => (232, 40),
        3 if kernel.columns > 64 => (160, 32),
        _ => (0, 0),
    }
}

fn hopper_entry(kernel: &Kernel, signature: &str, header: &str, math_type: &str) -> String {
    let scratch = match kernel.family {
        Family::Wide => {
            let slab = format!("SlabStore<{}>", kernel.mma_width());
            format!("{slab}::BOX_COLUMNS == {} && Math::MATH_WARPS * {slab}::BYTES", kernel.store_box_columns())
        }
        _ => "Math::Sum::FRAGMENTS * Math::Sum::FRAGMENT_BYTES".to_owned(),
    };
    format!(
        "#include \"hopper/{header}.cuh\"
         using Math = {math_type};
         static_assert(control::BYTES == {CONTROL_BYTES} && control::MAX_STAGES == {MAX_STAGES});
         static_assert(Math::STAGE_BYTES == {} && Math::SCALE_BYTES == {} && {scratch} == {});
         {signature}(const __grid_constant__ Params params, const __grid_constant__ Maps maps) {{
             run_hopper_kernel<Math>(maps, params);
         }}",
        kernel.stage_bytes(),
        kernel.scale_bytes(),
        kernel.scratch_bytes(1)
    )
}

fn layout_assertions() -> String {
    let of_struct = |&(name, size, fields): &(&str, usize, &[(&str, usize)])| {
        let offsets =
            fields.iter().map(|(field, offset)| format!(" && __INTADDR__(&(({name}*)0)->{field}) == {offset}"));
        format!("\nstatic_assert(sizeof({name}) == {size}{});", offsets.collect::<String>())
    };
    LAYOUTS.iter().map(of_struct).collect()
}

fn wgmma_widths() -> String {
    let mut widths: Vec<_> = KERNELS.iter().map(Kernel::mma_width).collect();
    widths.sort_unstable();
    widths.dedup();
    let signature = |width: &str| format!("(float (&d)[{width} / 2], u64 a, u64 b, int accumulate)");
    let specialise = |width: u32| {
        let count = width / 2;
        let list = |item: fn(u32) -> String| (0..count).map(item).collect::<Vec<_>>().join(", ");
        format!(
            "template <> DEVICE void wgmma_e4m3<{width}>{} {{ asm volatile(\"{{.reg .pred p; setp.ne.b32 p, %{}, 0; \
             wgmma.mma_async.sync.aligned.m64n{width}k32.f32.e4m3.e4m3 {{{}}}, %{count}, %{}, p, 1, 1;}}\" \
             : {} : \"l\"(a), \"l\"(b), \"r\"(accumulate)); }}\n",
            signature(&width.to_string()),
            count + 2,
            list(|i| format!("%{i}")),
            count + 1,
            list(|i| format!("\"+f\"(d[{i}])")),
        )
    };
    let specialisations: String = widths.into_iter().map(specialise).collect();
    format!("template <int N> DEVICE void wgmma_e4m3{};\n{specialisations}", signature("N"))
}
