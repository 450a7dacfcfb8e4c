//! The CUDA source of each weight-only kernel, for the build.

use super::kernels::{KERNELS, Kernel, MOST_STAGES, RING_OFFSET};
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
        (3, _) => (128, 32),
        (2, _) => (104, 32),
        _ => (224, 56),
    };
    format!(
        "#include \"sm90/weight_only/weight_only.cuh\"
         #include \"sm90/mixed/{header}.cuh\"
         using Mainloop = WeightOnly<{shape}, {store}, {consumer}, {producer}>;
         static_assert(Mainloop::MOST_STAGES == {MOST_STAGES} && Mainloop::TABLE + sizeof(Iq2Grid) <= {RING_OFFSET});
         static_assert(Mainloop::Row::ELEMENTS == {} && Mainloop::Row::ALIGNMENT == {} && Mainloop::PANEL_BYTES == {});
         static_assert(Mainloop::STAGE_BYTES == {} && Mainloop::Store::UNSPLIT_BYTES == {});",
        kernel.format.block_elements(),
        kernel.format.row_alignment(),
        kernel.panel_bytes(),
        kernel.token_stage_bytes(),
        kernel.scratch_bytes(1),
    )
}
