//! What an architecture gives the build: the source of one function.

use crate::spec::formats::{Decoder, Format, Kind, Tokens};
use crate::spec::program::Shared;
use crate::spec::target::Needs;

pub struct Source {
    /// These three are as in `Image`.
    pub name: String,
    pub needs: Needs,
    pub shared: Shared,
    /// Includes, aliases and assertions.
    pub prelude: String,
    /// The threads of a block, and the blocks that an SM must hold.
    pub bounds: (u32, Option<u32>),
    /// Of `params`, and of `maps`.
    pub types: (&'static str, Option<&'static str>),
    pub call: String,
}

impl Source {
    pub fn text(&self) -> String {
        let Self { name, prelude, bounds: (threads, resident), types: (params, maps), call, .. } = self;
        let resident = resident.map(|blocks| format!(", {blocks}")).unwrap_or_default();
        let maps = maps.map(|maps| format!(", const __grid_constant__ {maps} maps")).unwrap_or_default();
        format!(
            "{prelude}
             extern \"C\" __global__ __launch_bounds__({threads}{resident})
             void fg_{name}(const __grid_constant__ {params} params{maps}) {{ {call}; }}"
        )
    }
}

/// In kernels/formats/operands.cuh. `token_bytes` are those of a token's value in a stage, for a portable kernel of GGUF weights.
pub fn format_type(format: Format, token_bytes: u32) -> String {
    let block_k = if let Tokens::E4m3 { block_k } = format.row().tokens { block_k } else { 0 };
    match format.kind() {
        Kind::ScaledE4m3 => format!("ScaledE4m3<{}, {block_k}>", format.weight_rows()),
        Kind::Fp4 => format!("Fp4Weights<{block_k}>"),
        Kind::SixteenBit => "SixteenBit".to_owned(),
        Kind::WeightOnly(Decoder { portable: Some(block), .. }) => format!("GgufWeights<{block}, {token_bytes}>"),
        Kind::WeightOnly(_) => "DecodedWeights<64>".to_owned(),
    }
}

/// The header of that name, for the kernels that take any format.
pub fn decoders() -> String {
    let case = |format: &Format| {
        Some(format!("case {}: return visit.template operator()<{}>();\n", *format as u32, format.decoder()?.name))
    };
    let cases: String = Format::ALL.iter().filter_map(case).collect();
    format!("DEVICE void with_decoder(int format, auto visit) {{ switch (format) {{\n{cases}}} }}")
}
