//! Each operation: its arguments, their validation, and its lowering to steps.

mod activation;
mod casts;
mod checks;
mod declare;
mod dense;
mod feed_forward;
mod fp8_output;
mod gate_up;
mod gemv;
mod grouped;
mod hyper_connection;
mod indexer;
mod indexer_fp4;
mod k_groups;
mod last_wave;
mod linear_by_ids;
mod memory;
mod mlp;
mod moe;
mod moe_stages;
mod prenorm;
mod product;
mod repack;
mod router;
mod staging;
mod steps;
mod tokens;
mod weights;
mod widening;

pub(crate) use declare::{Declared, key_of};
pub(crate) use memory::Memory;
pub(crate) use steps::{Operation, lower};

/// The struct of each operation's arguments.
pub(crate) mod arguments {
    pub use crate::ops::activation::*;
    pub use crate::ops::casts::*;
    pub use crate::ops::dense::*;
    pub use crate::ops::gate_up::*;
    pub use crate::ops::grouped::*;
    pub use crate::ops::hyper_connection::*;
    pub use crate::ops::indexer::*;
    pub use crate::ops::mlp::*;
    pub use crate::ops::moe::*;
    pub use crate::ops::moe_stages::*;
    pub use crate::ops::prenorm::*;
    pub use crate::ops::repack::*;
    pub use crate::ops::router::*;
}

pub use declare::{Declaration, FieldDeclaration, Role};

/// Gives a macro every operation: its arguments, and the names of its function and of its query, if it has one.
macro_rules! with_operations {
    ($use:ident) => {
        $use! {
            Gemm: gemm, explain_gemm;
            GroupedGemm: grouped_gemm, explain_grouped_gemm;
            MaskedGemm: masked_gemm, explain_masked_gemm;
            KGroupedGemm: k_grouped_gemm, explain_k_grouped_gemm;
            Linear: linear, explain_linear;
            Mlp: mlp, explain_mlp;
            Moe: moe, explain_moe;
            ChooseExperts: choose_experts, explain_choose_experts;
            MoeRoute: moe_route;
            MoeGather: moe_gather;
            MoeGateUp: moe_gate_up, explain_moe_gate_up;
            Activate: activate;
            ActivateBackward: activate_backward;
            MoeCombine: moe_combine;
            PrenormGemm: prenorm_gemm, explain_prenorm_gemm;
            HyperConnection: hyper_connection, explain_hyper_connection;
            IndexerLogits: indexer_logits, explain_indexer_logits;
            PagedIndexerLogits: paged_indexer_logits, explain_paged_indexer_logits;
            IndexerSchedule: indexer_schedule;
            Quantize: quantize, explain_quantize;
            Dequantize: dequantize;
            ConvertScales: convert_scales;
            Repack: repack;
            RepackFp4: repack_fp4;
        }
    };
}
pub(crate) use with_operations;
