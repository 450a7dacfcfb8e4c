//! The list of the auxiliary kernels.

use crate::spec::params::gemv::GEMV_WARPS;
use crate::spec::params::view::AUXILIARY_THREADS;
use crate::spec::target::Needs::{self, Any, Fp8IfPresent, Sm90};

/// Of a card's shared memory, those with a dynamic part leave this much to their static one.
pub const AUXILIARY_STATIC_BYTES: u32 = 1024;
/// What a lane holds, in the kernels for routers of up to 256 experts.
pub const FEW_LANE_EXPERTS: u32 = 8;

#[allow(dead_code, reason = "the build reads some fields, and the library others")]
pub struct Auxiliary {
    pub name: &'static str,
    /// In kernels/, and the function there.
    pub header: &'static str,
    pub function: &'static str,
    /// The types of its parameters: a struct of `spec::params`, and any tensor maps.
    pub types: (&'static str, Option<&'static str>),
    pub needs: Needs,
    pub threads: u32,
    /// The blocks that an SM must hold, where ptxas would choose badly.
    pub resident: Option<u32>,
    /// The dynamic part, at most.
    pub shared_bytes: u32,
    /// For a query.
    pub does: &'static str,
    pub is_slow: bool,
}

const fn kernel(
    name: &'static str,
    header: &'static str,
    params: &'static str,
    needs: Needs,
    does: &'static str,
) -> Auxiliary {
    let (threads, types) = (AUXILIARY_THREADS, (params, None));
    Auxiliary {
        name,
        header,
        function: name,
        types,
        needs,
        threads,
        resident: None,
        shared_bytes: 0,
        does,
        is_slow: false,
    }
}

/// A warpgroup has 64 or 128 columns of heads.
const fn logits(name: &'static str, function: &'static str, columns: u32) -> Auxiliary {
    let (threads, resident, shared_bytes) = if columns == 64 { (384, Some(2), 105_216) } else { (512, None, 206_976) };
    let (types, plain) = (("Indexer", Some("IndexerMaps")), kernel(name, "indexer/logits", "", Sm90, SCORES));
    Auxiliary { function, types, threads, resident, shared_bytes, ..plain }
}

const fn mx_logits(name: &'static str, function: &'static str, columns: u32) -> Auxiliary {
    let (threads, shared_bytes) = if columns == 64 { (512, 206_976) } else { (384, 203_520) };
    Auxiliary { threads, resident: Some(1), shared_bytes, ..logits(name, function, columns) }
}

const fn gemv(name: &'static str, function: &'static str, plain: Auxiliary) -> Auxiliary {
    Auxiliary { name, function, threads: 32 * GEMV_WARPS, resident: Some(2), ..plain }
}

const GATE_UP: Auxiliary =
    kernel("", "gemv/gate_up", "GemvGateUp", Sm90, "It streams the gate and up weights past one token.");
const DOWN: Auxiliary = kernel("", "gemv/down", "GemvDown", Sm90, "It streams the down weights, and sums the results.");
const ONE_PASS: &str = "It quantises, and reads each value once.";
const SCORES: &str = "It scores the keys for a few queries at a time.";
const CHOOSES: &str = "It chooses each token's experts.";
const COMBINES: &str = "It combines each token's rows.";

macro_rules! kernels {
    ($($name:ident = $kernel:expr;)*) => {
        $(pub const $name: Auxiliary = $kernel;)*
        const OTHERS: &[Auxiliary] = &[$($name),*];
    };
}

/// The two kernels for one token, in a format of kernels/formats/gemv.cuh.
macro_rules! gemv {
    ($suffix:literal, $format:literal) => {
        [
            gemv(concat!("gemv_gate_up", $suffix), concat!("gemv_gate_up<", $format, ">"), GATE_UP),
            gemv(concat!("gemv_down", $suffix), concat!("gemv_down<", $format, ">"), DOWN),
        ]
    };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GemvFormat {
    E4m3,
    Bf16,
    E4m3ByChannel,
    Int4,
    Mxfp4,
    RepackedMxfp4,
}

/// In that order.
pub const GEMVS: &[[Auxiliary; 2]] = &[
    gemv!("", "GemvE4m3"),
    gemv!("_bf16", "GemvBf16"),
    gemv!("_by_channel", "GemvE4m3ByChannel"),
    gemv!("_int4", "GemvInt4"),
    gemv!("_mxfp4", "GemvMxfp4<false>"),
    gemv!("_repacked_mxfp4", "GemvMxfp4<true>"),
];

pub fn all() -> impl Iterator<Item = &'static Auxiliary> {
    OTHERS.iter().chain(GEMVS.as_flattened())
}

kernels! {
    QUANTIZE_ROWS = kernel("quantize_rows", "quantize/quantize_rows", "Cast", Fp8IfPresent, ONE_PASS);
    QUANTIZE_TILES = Auxiliary {
        function: "quantize_tiles<false>",
        resident: Some(3),
        ..kernel("quantize_tiles", "quantize/quantize_tiles", "Cast", Fp8IfPresent, ONE_PASS)
    };
    QUANTIZE_FP32_TILES =
        Auxiliary { name: "quantize_fp32_tiles", function: "quantize_tiles<true>", resident: Some(2), ..QUANTIZE_TILES };
    QUANTIZE_BLOCKS = Auxiliary {
        resident: Some(4),
        is_slow: true,
        does: "It quantises, and reads each value twice. One pass takes aligned, contiguous rows in blocks of 1x16, \
               1x32, ... or 1x512, and for E4M3 also 128x128 or 128x1.",
        ..kernel("quantize_blocks", "quantize/quantize_blocks", "Cast", Fp8IfPresent, "")
    };
    QUANTIZE_GROUPS = Auxiliary {
        resident: Some(2),
        ..kernel("quantize_groups", "quantize/quantize_groups", "GroupCast", Fp8IfPresent, ONE_PASS)
    };
    QUANTIZE_OUTPUT = kernel("quantize_output", "quantize/quantize_output", "OutputCast", Fp8IfPresent, "It quantises the sums.");
    ZERO_COUNT = kernel("zero_count", "quantize/quantize_output", "OutputCast", Any, "It zeroes the count.");
    WIDEN_FP4 = kernel("widen_fp4", "quantize/widen_fp4", "Cast", Any, "It widens the tokens to E4M3, which is exact.");
    FIT_ROWS = kernel("fit_rows", "quantize/fit_rows", "Cast", Any, "It scales each row that would not fit FP16.");
    ROUND_TOKENS = kernel("round_tokens", "quantize/round_tokens", "Cast", Any, "It rounds the tokens to 16 bits.");
    DEQUANTIZE = kernel("dequantize", "quantize/dequantize", "Cast", Fp8IfPresent, "It multiplies codes by scales.");
    DEQUANTIZE_WEIGHTS = kernel("dequantize_weights", "quantize/dequantize_weights", "WeightCast", Any, "It decodes weights.");
    COPY_ROWS = kernel("copy_rows", "quantize/copy_rows", "WeightCast", Any, "It lays rows of weights along K.");
    CONVERT_SCALES = kernel("convert_scales", "quantize/convert_scales", "Cast", Any, "It copies scales.");
    REPACK_FP4 = kernel("repack_fp4", "quantize/repack_fp4", "Cast", Any, "It reorders FP4 codes.");
    RESTAGE = Auxiliary {
        types: ("Restage", Some("Maps")),
        resident: Some(3),
        ..kernel("restage", "staging/restage", "", Any, "The product reads from workspace, with K contiguous.")
    };
    ADD_PARTIALS = kernel("add_partials", "staging/add_partials", "PartialSums", Any, "It adds up in workspace.");
    PRENORM = Auxiliary {
        function: "prenorm<true>",
        shared_bytes: 67_584,
        ..kernel("prenorm", "prenorm/prenorm", "Prenorm", Any, "It multiplies in TF32, straight from memory.")
    };
    PRENORM_STRIDED = Auxiliary {
        name: "prenorm_strided",
        function: "prenorm<false>",
        is_slow: true,
        does: "It reads single elements: wide loads take contiguous, aligned rows and K a multiple of 8.",
        ..PRENORM
    };
    MIX_STREAMS = kernel("mix_streams", "streams/mix", "MixStreams", Any, "It writes the new streams.");
    COLLAPSE_STREAMS = kernel("collapse_streams", "streams/collapse", "CollapseStreams", Any, "It finds the mixes, and the normed sum.");
    CHOOSE = Auxiliary { function: "choose<8>", ..kernel("choose", "moe/choose", "Choose", Any, CHOOSES) };
    CHOOSE_OF_MANY = Auxiliary { name: "choose_of_many", function: "choose<32>", resident: Some(1), ..CHOOSE };
    ROUTE = Auxiliary {
        shared_bytes: u32::MAX,
        ..kernel("route", "moe/route", "Route", Fp8IfPresent, "It routes the choices to rows.")
    };
    GATHER = kernel("gather", "moe/gather", "Gather", Any, "It gathers each row's token.");
    ACTIVATE = kernel("activate", "moe/activate", "Activate", Fp8IfPresent, "It applies the activation.");
    ACTIVATE_BACKWARD = kernel("activate_backward", "moe/activate_backward", "ActivateBackward", Any, "It differentiates the activation.");
    COMBINE = Auxiliary { function: "combine<false, false>", ..kernel("combine", "moe/combine", "Combine", Any, COMBINES) };
    COMBINE_WITH_OTHERS = Auxiliary { name: "combine_with_others", function: "combine<false, true>", resident: Some(4), ..COMBINE };
    RESCALE_AND_COMBINE =
        Auxiliary { name: "rescale_and_combine", function: "combine<true, true>", resident: Some(2), ..COMBINE };
    CUT_REQUESTS = kernel("cut_requests", "indexer/cut_requests", "IndexerCuts", Any, "It shares out the keys.");
    PORTABLE_LOGITS = Auxiliary {
        function: "portable_logits<ScaledKeys>",
        resident: Some(2),
        ..kernel("portable_logits", "portable/logits", "PortableIndexer", Fp8IfPresent, SCORES)
    };
    MXFP4_LOGITS = Auxiliary { name: "mxfp4_logits", function: "portable_logits<MxKeys<4>>", needs: Any, ..PORTABLE_LOGITS };
    MXFP8_LOGITS = Auxiliary { name: "mxfp8_logits", function: "portable_logits<MxKeys<8>>", resident: Some(1), ..MXFP4_LOGITS };
    FOLD_FP4 = kernel("fold_fp4", "indexer/fold_fp4", "FoldFp4", Sm90, "It folds a head's scales into E4M3 codes.");
    LOGITS_4X16 = logits("indexer_logits_4x16", "indexer_logits<64, 16>", 64);
    LOGITS_2X32 = logits("indexer_logits_2x32", "indexer_logits<64, 32>", 64);
    LOGITS_1X64 = logits("indexer_logits_1x64", "indexer_logits<64, 64>", 64);
    LOGITS_8X16 = logits("indexer_logits_8x16", "indexer_logits<128, 16>", 128);
    LOGITS_4X32 = logits("indexer_logits_4x32", "indexer_logits<128, 32>", 128);
    LOGITS_2X64 = logits("indexer_logits_2x64", "indexer_logits<128, 64>", 128);
    MX_LOGITS_2X32 = mx_logits("mx_logits_2x32", "indexer_logits<64, 32, true>", 64);
    MX_LOGITS_1X64 = mx_logits("mx_logits_1x64", "indexer_logits<64, 64, true>", 64);
    MX_LOGITS_4X32 = mx_logits("mx_logits_4x32", "indexer_logits<128, 32, true>", 128);
    MX_LOGITS_2X64 = mx_logits("mx_logits_2x64", "indexer_logits<128, 64, true>", 128);
}

impl Auxiliary {
    pub fn named(name: &str) -> &'static Self {
        all().find(|kernel| kernel.name == name).expect("a step that is no product has an auxiliary kernel")
    }
}
