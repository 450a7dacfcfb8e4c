//! The problems of the self-test. Each name starts with that of its operation.

use crate::context::arena::Arena;
use crate::ops::Operation;
use crate::ops::arguments::*;
use crate::types::DType::{self, BF16, E2M1, E4M3, F32, I32, U4X8, UE8M0X4};
use crate::types::{GroupLayout, Operand, Router};

type Built = Box<dyn Operation>;
/// Sizes off the tiles' grid.
const N: i64 = 200;
const K: i64 = 384;
const EXPERTS: i64 = 3;
const ROWS: i64 = 150;
const OFFSETS: [i32; 4] = [0, 70, 70, 150];
const IDS: [i32; 6] = [2, 0, 1, -1, 0, 2];

type Problem = fn(&mut Arena) -> Built;

pub const PROBLEMS: &[(&str, Problem)] = &[
    ("gemm, FP8, 5 rows", |arena| dense(arena, 5, [(E4M3, F32, [1, 128]), (E4M3, F32, [128, 128])])),
    ("gemm, FP8, 3000 rows", |arena| dense(arena, 3000, [(E4M3, F32, [1, 128]), (E4M3, F32, [128, 128])])),
    ("gemm, FP8 in 32x32 blocks", |arena| dense(arena, ROWS, [(E4M3, F32, [1, 32]), (E4M3, F32, [32, 32])])),
    ("gemm, MXFP8", |arena| dense(arena, ROWS, [(E4M3, UE8M0X4, [1, 32]); 2])),
    ("gemm, MXFP4 weights", |arena| dense(arena, ROWS, [(E4M3, F32, [1, 128]), (E2M1, UE8M0X4, [1, 32])])),
    ("gemm, MXFP4", |arena| dense(arena, ROWS, [(E2M1, UE8M0X4, [1, 32]); 2])),
    ("gemm, BF16", |arena| {
        let [a, b] = [ROWS, N].map(|rows| Operand::unscaled(arena.random(BF16, [rows, K])));
        Box::new(Gemm { bias: Some(arena.random(F32, [N])), ..Gemm::new(a, b, arena.output(BF16, [ROWS, N])) })
    }),
    ("gemm, FP8 output", |arena| {
        let gemm = Gemm::new(tokens(arena, [ROWS, K]), weights(arena, [N, K]), arena.output(E4M3, [ROWS, N]));
        Box::new(Gemm { d_scales: Some(arena.output(UE8M0X4, [ROWS, 2])), ..gemm })
    }),
    ("grouped_gemm", |arena| {
        let (a, b, d) = (tokens(arena, [ROWS, K]), weights(arena, [EXPERTS, N, K]), arena.output(BF16, [ROWS, N]));
        Box::new(GroupedGemm::new(a, b, d, arena.indices(&OFFSETS, [EXPERTS + 1]), GroupLayout::Offsets))
    }),
    ("masked_gemm", |arena| {
        let (a, b) = (tokens(arena, [EXPERTS, 64, K]), weights(arena, [EXPERTS, N, K]));
        Box::new(MaskedGemm::new(a, b, arena.output(BF16, [EXPERTS, 64, N]), arena.indices(&[9, 0, 64], [EXPERTS])))
    }),
    ("k_grouped_gemm", |arena| {
        let (a, b, d) = (tokens(arena, [ROWS, K]), tokens(arena, [N, K]), arena.output(F32, [2, ROWS, N]));
        Box::new(KGroupedGemm::new(a, b, d, arena.indices(&[256, 128], [2]), GroupLayout::Sizes))
    }),
    ("linear, FP8", |arena| {
        Box::new(Linear::new(arena.random(BF16, [3, K]), weights(arena, [N, K]), arena.output(BF16, [3, N])))
    }),
    ("linear, INT4", |arena| {
        let b = arena.operand(U4X8, [N, K], BF16, [1, 128]);
        Box::new(Linear::new(arena.random(BF16, [ROWS, K]), b, arena.output(BF16, [ROWS, N])))
    }),
    ("mlp", |arena| {
        let (tokens, gate_up) = (Operand::unscaled(arena.random(BF16, [20, K])), weights(arena, [256, K]));
        Box::new(Mlp::new(tokens, gate_up, weights(arena, [K, 128]), arena.output(BF16, [20, K])))
    }),
    ("moe, one token", |arena| layer(arena, 1)),
    ("moe, 150 tokens", |arena| layer(arena, ROWS)),
    ("choose_experts", |arena| {
        let router = Router::of_logits(arena.random(F32, [20, 64]));
        Box::new(ChooseExperts::new(router, arena.output(I32, [20, 4]), arena.output(F32, [20, 4])))
    }),
    ("moe_route", |arena| {
        let (ids, offsets) = (arena.indices(&IDS, [ROWS, 2]), arena.output(I32, [EXPERTS + 1]));
        Box::new(MoeRoute::new(ids, offsets, arena.output(I32, [2 * ROWS]), arena.output(I32, [ROWS, 2])))
    }),
    ("moe_gather", |arena| {
        let rows = Operand::unscaled(arena.output(BF16, [ROWS, K]));
        Box::new(MoeGather::new(Operand::unscaled(arena.random(BF16, [3, K])), arena.indices(&IDS, [ROWS]), rows))
    }),
    ("moe_gate_up", |arena| {
        let (a, b, offsets) =
            (tokens(arena, [ROWS, K]), weights(arena, [EXPERTS, 256, K]), arena.indices(&OFFSETS, [EXPERTS + 1]));
        Box::new(MoeGateUp::new(a, b, offsets, Operand::unscaled(arena.output(BF16, [ROWS, 128]))))
    }),
    ("activate", |arena| Box::new(Activate::new(arena.random(BF16, [20, 2 * K]), quantized(arena)))),
    ("activate_backward", |arena| {
        let (sums, gradient) = (arena.random(BF16, [20, 2 * N]), arena.random(BF16, [20, N]));
        Box::new(ActivateBackward::new(sums, gradient, arena.output(BF16, [20, 2 * N])))
    }),
    ("moe_combine", |arena| {
        Box::new(MoeCombine::new(arena.random(BF16, [3, K]), arena.indices(&IDS, [20, 2]), arena.output(BF16, [20, K])))
    }),
    ("prenorm_gemm", |arena| {
        let (a, b) = (arena.random(BF16, [20, K]), arena.random(F32, [24, K]));
        Box::new(PrenormGemm::new(a, b, arena.output(F32, [20, 24]), arena.output(F32, [20])))
    }),
    ("hyper_connection", hyper_connection),
    ("indexer_logits, FP8", |arena| Box::new(logits(arena, E4M3, F32))),
    ("indexer_logits, MXFP4", |arena| {
        Box::new(IndexerLogits { query_scales: Some(arena.random(UE8M0X4, [20, 32])), ..logits(arena, E2M1, UE8M0X4) })
    }),
    ("indexer_logits, sparse MXFP8", |arena| {
        let (query_scales, blocks) =
            (Some(arena.random(UE8M0X4, [20, 32])), Some(arena.indices(&[0, 3, 4, 11], [20, 4])));
        Box::new(IndexerLogits { query_scales, blocks, block_size: 8, ..logits(arena, E4M3, UE8M0X4) })
    }),
    ("paged_indexer_logits", |arena| {
        let (queries, keys) = (arena.random(E4M3, [2, 1, 32, 128]), arena.random(E4M3, [3, 64, 128]));
        let (scales, weights) = (arena.random(F32, [3, 64]), arena.random(F32, [2, 1, 32]));
        let (lengths, table) = (arena.indices(&[100, 9], [2, 1]), arena.indices(&[2, 0, 1], [2, 2]));
        Box::new(PagedIndexerLogits::new(
            queries,
            keys,
            scales,
            weights,
            lengths,
            table,
            arena.output(F32, [2, 1, 128]),
        ))
    }),
    ("indexer_schedule", |arena| {
        Box::new(IndexerSchedule::new(arena.indices(&[900, 9], [5, 1]), arena.output(I32, [9, 2])))
    }),
    ("quantize", |arena| Box::new(Quantize::new(arena.random(BF16, [20, K]), quantized(arena)))),
    ("dequantize", |arena| Box::new(Dequantize::new(tokens(arena, [20, K]), arena.output(F32, [20, K])))),
    ("convert_scales", |arena| {
        Box::new(ConvertScales::new(arena.random(UE8M0X4, [20, 3]), arena.output(F32, [20, 12])))
    }),
    ("repack", |arena| {
        let (input, output) = (arena.random(U4X8, [N, K / 8]), arena.output(U4X8, [N, K / 8]));
        Box::new(Repack::new(Operand::unscaled(input), Operand::unscaled(output)))
    }),
    ("repack_fp4", |arena| Box::new(RepackFp4::new(arena.random(E2M1, [N, K]), arena.output(E2M1, [N, K])))),
];

fn tokens<const RANK: usize>(arena: &mut Arena, shape: [i64; RANK]) -> Operand {
    arena.operand(E4M3, shape, F32, [1, 128])
}

fn weights<const RANK: usize>(arena: &mut Arena, shape: [i64; RANK]) -> Operand {
    arena.operand(E4M3, shape, F32, [128, 128])
}

fn quantized(arena: &mut Arena) -> Operand {
    Operand::new(arena.output(E4M3, [20, K]), arena.output(F32, [20, K / 128]))
}

/// For A and for B: its type, that of its scales, and their block.
fn dense(arena: &mut Arena, m: i64, sides: [(DType, DType, [u32; 2]); 2]) -> Built {
    let [a, b] = [(m, sides[0]), (N, sides[1])]
        .map(|(rows, (dtype, scales, block))| arena.operand(dtype, [rows, K], scales, block));
    Box::new(Gemm::new(a, b, arena.output(BF16, [m, N])))
}

fn layer(arena: &mut Arena, count: i64) -> Built {
    let (tokens, ids, shares) =
        (arena.random(BF16, [count, K]), arena.indices(&IDS, [count, 2]), arena.random(F32, [count, 2]));
    let (gate_up, down) = (weights(arena, [EXPERTS, 256, K]), weights(arena, [EXPERTS, K, 128]));
    Box::new(Moe::new(Operand::unscaled(tokens), ids, shares, gate_up, down, arena.output(BF16, [count, K])))
}

fn logits(arena: &mut Arena, dtype: DType, scales: DType) -> IndexerLogits<'static> {
    let (queries, keys, scales) =
        (arena.random(dtype, [20, 32, 128]), arena.random(dtype, [N, 128]), arena.random(scales, [N]));
    let (weights, ends) = (arena.random(F32, [20, 32]), arena.indices(&[200, 7, 90], [20]));
    IndexerLogits::new(queries, keys, scales, weights, ends, arena.output(F32, [20, N]))
}

fn hyper_connection(arena: &mut Arena) -> Built {
    let (x, residual) = (arena.random(BF16, [5, K]), arena.random(BF16, [5, 4, K]));
    let (post, comb, weights) =
        (arena.random(F32, [5, 4]), arena.random(F32, [5, 4, 4]), arena.random(F32, [24, 4 * K]));
    let [scales, biases, norm] = [3, 24, K].map(|length| arena.random(F32, [length]));
    let (streams, new_post, new_comb) =
        (arena.output(BF16, [5, 4, K]), arena.output(F32, [5, 4]), arena.output(F32, [5, 4, 4]));
    let boundary =
        HyperConnection::new(x, residual, post, comb, weights, scales, biases, norm, streams, new_post, new_comb);
    Box::new(HyperConnection { y: Some(arena.output(BF16, [5, K])), ..boundary })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::Planner;
    use crate::context::call::Call;
    use crate::ops::key_of;
    use crate::types::{Gpu, Options, Workspace};

    /// Else each call with new pointers would be prepared in full.
    #[test]
    fn the_launches_of_every_operation_can_be_relocated() {
        for card in ["h100", "a100", "rtx5090"] {
            let planner = Planner::new(Gpu::model(card).unwrap());
            for (name, problem) in PROBLEMS {
                let operation = problem(&mut Arena::at(1 << 40));
                let options =
                    Options { workspace: Workspace { address: 1 << 41, bytes: 1 << 30 }, ..*operation.options() };
                let call = Call::of(&*operation, options, &planner, || Ok(())).unwrap();
                let relocations =
                    call.relocations(&*operation, options, &key_of(&*operation, &options).unwrap(), &planner);
                assert!(relocations.is_some_and(|found| found.len() > call.memory.0.len()), "{name} on the {card}");
            }
        }
    }
}
