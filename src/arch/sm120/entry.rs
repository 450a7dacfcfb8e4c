//! The CUDA source of each kernel for sm_120, for the build.

use std::collections::BTreeMap;

use super::kernels::{KERNELS, Kernel, Scales};
use crate::source::Source;
use crate::spec::program::Shared;
use crate::spec::target::Needs;

pub fn sources() -> impl Iterator<Item = Source> {
    let all =
        KERNELS.iter().flat_map(|kernel| [false, true].map(|are_packed| source(kernel, kernel.scales(are_packed))));
    all.map(|source| (source.name.clone(), source)).collect::<BTreeMap<_, _>>().into_values()
}

fn source(kernel @ Kernel(tile): &Kernel, scales: Scales) -> Source {
    let scale_k = if scales == Scales::FloatsBy32 { 32 } else { 128 };
    let format = if tile.is_fp4() { format!("Fp4Weights<{scale_k}>") } else { format!("ScaledE4m3<1, {scale_k}>") };
    let prelude = format!(
        "#include \"sm120/block_scaled.cuh\"
         using Mainloop = BlockScaled<BlockScaledShape<{format}, {}, {}, {}, {}>>;
         static_assert(Mainloop::STAGE_BYTES == {} && Mainloop::SCALE_BYTES == {} && Mainloop::Store::UNSPLIT_BYTES == {});",
        tile.rows,
        tile.columns,
        scales == Scales::Packed,
        kernel.packs_weights(scales),
        kernel.stage_bytes(),
        kernel.scale_bytes(scales),
        kernel.scratch_bytes(1),
    );
    Source {
        name: kernel.program(scales),
        needs: Needs::Sm120,
        shared: Shared::Stages,
        prelude,
        bounds: (kernel.threads(), Some(tile.resident)),
        types: ("Params", Some("Maps")),
        call: "run_sm90_kernel<Mainloop>(maps, params)".to_owned(),
    }
}
