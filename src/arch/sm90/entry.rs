//! The CUDA source of each of Hopper's kernels, for the build.

use std::ops::Range;

use super::kernels::{CONTROL_BYTES, Family, KERNELS, Kernel, MAX_STAGES, Variant};
use crate::source::{Source, format_type};
use crate::spec::formats::Format;
use crate::spec::program::Shared;
use crate::spec::target::Needs;

pub fn sources() -> impl Iterator<Item = Source> {
    KERNELS.iter().flat_map(|kernel| {
        let variants = [
            (Variant::General, "GENERAL"),
            (Variant::UnsplitDense, "UNSPLIT_DENSE"),
            (Variant::SplitDense, "SPLIT_DENSE"),
            (Variant::Grouped, "GROUPED"),
            (Variant::Quantizing, if kernel.has(Variant::UnsplitDense) { "UNSPLIT_DENSE" } else { "GENERAL" }),
        ];
        variants.into_iter().filter(|&(variant, _)| kernel.has(variant)).map(|(variant, in_cuda)| Source {
            name: kernel.program(variant),
            needs: Needs::Sm90,
            shared: Shared::Stages,
            prelude: format!(
                "#define VARIANT {in_cuda}\n#define QUANTIZES_OUTPUT {}\n{}",
                variant == Variant::Quantizing,
                prelude(kernel)
            ),
            bounds: (kernel.threads(), Some(kernel.resident)),
            types: ("Params", Some("Maps")),
            call: "run_sm90_kernel<Mainloop>(maps, params)".to_owned(),
        })
    })
}

fn prelude(kernel: &Kernel) -> String {
    let (format, warpgroups, width) = (format_type(kernel.format, 2), kernel.warpgroups(), kernel.mma_width());
    let (consumer, producer) = if kernel.is_mixed() { mixed_register_split(kernel) } else { register_split(kernel) };
    let mixed = |store, is_gated| {
        let shape = format!("MixedShape<{format}, {width}, {}, {}, {is_gated}>", kernel.columns, 4 * warpgroups);
        (format!("MixedInput<{shape}, {store}, {consumer}, {producer}>"), "Mainloop::Store::UNSPLIT_BYTES".to_owned())
    };
    let (headers, (mainloop, scratch)): (&[_], _) = match kernel.family {
        Family::Wide => {
            let [halves, floats] = [false, true].map(|is_fp32| kernel.store_box_columns(is_fp32));
            let slab = format!("SlabStore<{width}>");
            let boxes = format!("{slab}::BOX_COLUMNS == {halves} && {slab}::FLOAT_BOX_COLUMNS == {floats}");
            let mainloop =
                format!("Wide<{format}, {warpgroups}, {width}, {}, {consumer}, {producer}>", kernel.pieces());
            (&["wide"], (mainloop, format!("{boxes} && Mainloop::CONSUMER_WARPS * {slab}::BYTES")))
        }
        Family::Narrow => {
            let scratch = "Mainloop::Sum::FRAGMENTS * Mainloop::Sum::FRAGMENT_BYTES".to_owned();
            (&["narrow"], (format!("Narrow<{format}, {width}, {warpgroups}>"), scratch))
        }
        Family::Mixed => (&["mixed/mixed", "mixed/product_store"], mixed("ProductStore", false)),
        Family::Gated => (&["mixed/mixed", "mixed/gated_store"], mixed("GatedStore", true)),
        Family::WideGated => {
            let mainloop = format!("WideGated<{format}, {consumer}, {producer}>");
            (&["wide_gated/wide_gated"], (mainloop, "Mainloop::Store::BYTES".to_owned()))
        }
    };
    let includes: String = headers.iter().map(|header| format!("#include \"sm90/{header}.cuh\"\n")).collect();
    format!(
        "{includes}using Mainloop = {mainloop};
         static_assert(control::BYTES == {CONTROL_BYTES} && control::MAX_STAGES == {MAX_STAGES} && {scratch} == {});
         static_assert(Mainloop::TOKENS_BY_TMA == {} && Mainloop::STAGE_BYTES == {} && Mainloop::SCALE_BYTES == {});",
        kernel.scratch_bytes(1),
        kernel.has_token_map(),
        kernel.stage_bytes(),
        kernel.scale_bytes(),
    )
}

/// Registers for each consumer and each producer thread of a wide kernel; zeros where an equal share is enough.
fn register_split(kernel: &Kernel) -> (u32, u32) {
    match kernel.warpgroups() {
        2 if kernel.format == Format::SixteenBit && kernel.family == Family::WideGated => (216, 72),
        // These have no products to hold beside their accumulator, but more ways to load.
        2 if kernel.format == Format::SixteenBit && (129..=192).contains(&kernel.columns) => (216, 72),
        3 if kernel.format == Format::SixteenBit => (144, 80),
        2 if kernel.format == Format::SixteenBit && kernel.columns <= 128 => (0, 0),
        2 if kernel.columns > 96 => (232, 40),
        3 if kernel.columns > 64 => (160, 32),
        _ => (0, 0),
    }
}

fn mixed_register_split(kernel: &Kernel) -> (u32, u32) {
    match (kernel.warpgroups(), kernel.resident, kernel.rows) {
        (2, 2, 32..) => (88, 40),
        (2, 2, _) if kernel.columns == 256 => (88, 40),
        (2, 2, _) if kernel.is_fp4() => (72, 56),
        (2, 1, 128..) => (216, 40),
        (2, 1, _) if kernel.columns == 256 => (208, 48),
        (2, 1, _) => (192, 64),
        (4, _, 32..) => (96, 48),
        _ => (0, 0),
    }
}

/// The header of that name, since each width spells out its registers.
pub fn wgmma_widths() -> String {
    let specialise = |width| {
        let methods = ["e4m3", "e4m3_from_registers", "bf16", "bf16_from_registers", "fp16"]
            .map(|name| wgmma(width, name))
            .concat();
        format!("template <> struct Wgmma<{width}> {{\n{methods}}};\n")
    };
    format!("template <int N> struct Wgmma;\n{}", (8..=256).step_by(8).map(specialise).collect::<String>())
}

/// Only the 16-bit types can be transposed.
fn wgmma(width: u32, name: &str) -> String {
    let (count, element, k) = (width / 2, name[..4].replace("fp", "f"), if name.starts_with("e4m3") { 32 } else { 16 });
    let list = |range: Range<u32>, item: fn(u32) -> String| range.map(item).collect::<Vec<_>>().join(", ");
    let (numbered, a_at) = (|i| format!("%{i}"), count + 2);
    let (a_type, a_operand, a_inputs) = if name.ends_with("registers") {
        ("const u32*", format!("{{{}}}", list(a_at..a_at + 4, numbered)), list(0..4, |i| format!("\"r\"(a[{i}])")))
    } else {
        ("u64", numbered(a_at), "\"l\"(a)".to_owned())
    };
    let (template, immediates, inputs) = match k {
        16 if name.ends_with("registers") => ("", ", 0".to_owned(), ""),
        16 => ("template <int TA, int TB>", format!(", %{}, %{}", count + 3, count + 4), ", \"n\"(TA), \"n\"(TB)"),
        _ => ("", String::new(), ""),
    };
    format!(
        "{template} static DEVICE void {name}(float* d, {a_type} a, u64 b, int accumulate) {{ \
         asm volatile(\"{{.reg .pred p; setp.ne.b32 p, %{}, 0; \
         wgmma.mma_async.sync.aligned.m64n{width}k{k}.f32.{element}.{element} {{{}}}, {a_operand}, %{count}, p, 1, 1{immediates};}}\" \
         : {} : \"l\"(b), \"r\"(accumulate), {a_inputs}{inputs}); }}\n",
        count + 1,
        list(0..count, numbered),
        list(0..count, |i| format!("\"+f\"(d[{i}])")),
    )
}
