//! The CUDA source of each weight-only kernel, for the build.

use super::kernels::{KERNELS, Kernel, MOST_STAGES};
use crate::source::Source;
use crate::spec::program::Shared;
use crate::spec::target::Needs;

pub fn sources() -> impl Iterator<Item = Source> {
    KERNELS.iter().map(|kernel| Source {
        name: kernel.to_string(),
        needs: Needs::Sm90,
        shared: Shared::Stages,
        prelude: prelude(kernel),
        bounds: (kernel.threads(), Some(kernel.resident)),
        types: ("WeightOnlyParams", Some("Maps")),
        call: "Mainloop::run(params, maps)".to_owned(),
    })
}

fn prelude(kernel: &Kernel) -> String {
    let (header, store) =
        if kernel.has_gate() { ("gated_store", "GatedStore") } else { ("product_store", "ProductStore") };
    let (decoder_header, decoder) =
        if kernel.decoder().run.is_some() { ("code_decoder", "CodeDecoder") } else { ("gguf_decoder", "GgufDecoder") };
    let (loop_header, main_loop) =
        if kernel.scales_sums() { ("mma_loop", "MmaLoop") } else { ("wgmma_loop", "WgmmaLoop") };
    let shape = format!(
        "WeightOnlyShape<{}, {}, {}, {}>",
        kernel.decoder().name,
        kernel.rows,
        kernel.columns,
        kernel.has_gate()
    );
    // Registers for each consumer and each producer thread.
    let (consumer, producer) = match (kernel.resident, kernel.rows) {
        _ if kernel.has_gate() => (112, 32),
        (2, _) => (104, 32),
        _ => (224, 56),
    };
    format!(
        "#include \"sm90/weight_only/weight_only.cuh\"
         #include \"sm90/mixed/{header}.cuh\"
         #include \"sm90/weight_only/{decoder_header}.cuh\"
         #include \"sm90/weight_only/{loop_header}.cuh\"
         using Mainloop = WeightOnly<{shape}, {decoder}, {main_loop}, {store}, {consumer}, {producer}>;
         static_assert(Mainloop::MOST_STAGES == {MOST_STAGES} && Mainloop::RINGS == {});
         static_assert(Mainloop::Row::ELEMENTS == {} && Mainloop::Row::ALIGNMENT == {} && Mainloop::PANEL_BYTES == {});
         static_assert(Mainloop::STAGE_BYTES == {} && Mainloop::Store::UNSPLIT_BYTES == {});",
        kernel.ring_offset(),
        kernel.format.block_elements(),
        kernel.format.row_alignment(),
        kernel.panel_bytes(),
        kernel.token_stage_bytes(),
        kernel.scratch_bytes(1),
    )
}
