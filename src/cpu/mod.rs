//! The operations on host memory, in plain threaded code.

mod depth;
mod element;
mod gemm;
mod indexer;
mod moe;
mod prenorm;
mod quantize;
mod repack;
mod segments;
mod threads;
mod tile;

pub(crate) use gemm::gemm;
pub(crate) use indexer::{indexer_logits, indexer_schedule};
pub(crate) use moe::{combine, gate_up, moe, route};
pub(crate) use prenorm::prenorm;
pub(crate) use quantize::cast;
pub(crate) use repack::repack_fp4;
