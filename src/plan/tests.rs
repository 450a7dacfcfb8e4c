//! Every candidate, not just the chosen one, fits its card and the kernels' rules.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::candidates::BLOCK_OVERHEAD;
use super::*;
use crate::catalog::format::{BLOCKS_32, BLOCKS_128, FP4_32, FP4_128, Format, GGUF_FP4, GGUF_Q8, ROWS_32, ROWS_128};
use crate::catalog::memory::{CONTROL_BYTES, MAX_STAGES};
use crate::problem::{Grouping, Output};
use crate::types::DType;

fn cards() -> impl Strategy<Value = Gpu> {
    let h100 = Gpu::model("h100").unwrap();
    let slice = Gpu { sms: 48, clusters: [0, 48, 24, 16, 12, 8, 8, 4, 0], ..h100.clone() };
    let hoppers = prop::sample::select(vec![h100, Gpu::model("h200").unwrap(), slice]);
    let models = prop::sample::select(Gpu::model_names().collect::<Vec<_>>());
    let paths = prop::sample::select(vec![Path::Portable, Path::Portable16]);
    prop_oneof![
        hoppers,
        (models, paths).prop_map(|(name, path)| Gpu::model(name).unwrap().on_path(Some(path)).unwrap())
    ]
}

/// Spread evenly over the powers of two.
fn extent(bits: u32) -> impl Strategy<Value = u32> {
    (0..=bits).prop_flat_map(|bits| 1..=1u32 << bits)
}

prop_compose! {
    fn requests()(
        gpu in cards(),
        (batches, m, n, k) in (prop_oneof![Just(1), extent(7)], extent(17), extent(17), extent(17)),
        groups in prop::option::of((extent(8), extent(12))),
        sm_budget in prop_oneof![Just(0), 1..140u32],
        [batch_invariant, dependent_launch, constant_weights, suits_tma, signals, fuses] in any::<[bool; 6]>(),
        format in prop::sample::select(vec![BLOCKS_128, ROWS_128, BLOCKS_32, ROWS_32, Format::SixteenBit, FP4_128, FP4_32, GGUF_Q8, GGUF_FP4]),
        transposed in any::<[bool; 2]>(),
        dtype in prop::sample::select(vec![DType::BF16, DType::F32]),
    ) -> (Request, Gpu) {
        let grouping = groups.map(|(groups, rows)| Grouping { groups, expected_rows: rows.min(m) });
        let output = Output { suits_tma, signals: signals && grouping.is_some() && !format.is_fp4(), ..Output::aligned(dtype) };
        let transposed = transposed.map(|wanted| wanted && format == Format::SixteenBit);
        let shape = GemmShape { output, transposed, grouping, ..GemmShape::dense(format, [batches, m, n, k]) };
        let fused = if grouping.is_some() { Fusion::Gating { apart: n % 2 == 0, quantises: false } } else { Fusion::Quantiser };
        let fused = GemmShape { m: if grouping.is_some() { m } else { m.min(16) }, fusion: fused, output: Output::aligned(dtype), ..shape };
        let options = Options { sm_budget, batch_invariant, dependent_launch, constant_weights, ..Options::default() };
        let [plain, fused] = [shape, fused].map(|shape| Request::new(shape, &options, &gpu));
        let has_kernel = KERNELS.iter().any(|kernel| candidates::can_run(kernel, &fused, &gpu));
        (if fuses && has_kernel && !transposed[0] { fused } else { plain }, gpu)
    }
}

fn assert_fits_the_card(plan: &Plan, request: &Request, gpu: &Gpu) {
    let (kernel, size) = (plan.kernel(), plan.cluster.size());
    assert!(plan.blocks > 0 && plan.blocks.is_multiple_of(size));
    assert!(plan.blocks / size <= gpu.clusters[size as usize] * plan.per_sm);
    assert!(request.sms == gpu.sms || plan.blocks <= request.sms);
    assert!(plan.per_sm <= kernel.resident);
    assert!(plan.per_sm * (plan.shared.bytes + BLOCK_OVERHEAD) <= gpu.shared_bytes + BLOCK_OVERHEAD);
}

fn assert_follows_the_portable_kernels_rules(plan: &Plan, request: &Request) {
    let (kernel, shared) = (plan.kernel(), plan.shared);
    assert!((2..=kernel.most_portable_stages()).contains(&plan.stages) && plan.cluster == Cluster::Alone);
    assert!(shared.stage_bytes.is_multiple_of(128));
    assert!(shared.stage_bytes >= kernel.portable_stage_bytes(request.shape.m.min(kernel.rows)));
    assert!((plan.stages - 1) * shared.stage_bytes + kernel.portable_stage_bytes(kernel.rows) <= shared.bytes);
    assert!(kernel.k_warps() == 1 || !request.batch_invariant);
}

fn assert_follows_the_kernels_rules(plan: &Plan, request: &Request) {
    let (kernel, tiling, shared) = (plan.kernel(), plan.tiling(&request.shape), plan.shared);
    assert!((2..=MAX_STAGES).contains(&plan.stages));
    assert!(plan.pipeline(request).early_blocks <= if request.constant_weights { plan.stages } else { 0 });

    let ring_end = shared.ring_offset + plan.stages * kernel.stage_bytes();
    assert!(CONTROL_BYTES + plan.stages * kernel.scale_bytes() <= shared.ring_offset);
    assert!(shared.ring_offset.is_multiple_of(1024) && shared.scratch_offset.is_multiple_of(1024));
    assert!(ring_end.max(shared.scratch_offset + kernel.scratch_bytes(tiling.splits)) <= shared.bytes);
    assert!(
        shared.scratch_offset >= ring_end
            || (tiling.splits > 1 && matches!(kernel.family, Family::Wide | Family::Mixed))
    );

    for Boxes { rows, short_rows, transposed, .. } in plan.boxes(&request.shape) {
        assert!(rows <= 256 && rows.is_multiple_of(if transposed == 1 { 64 } else { 8 }) && short_rows < rows);
    }
    if tiling.splits > 1 {
        assert!(!request.batch_invariant);
        if kernel.family == Family::Gated {
            assert!(tiling.splits.is_power_of_two() && kernel.rows <= 32);
        } else {
            assert!(request.shape.grouping.is_none() && plan.blocks == tiling.work * tiling.splits);
        }
        assert!(tiling.split_blocks >= if kernel.family == Family::Wide { 2 } else { 1 });
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 6000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn every_candidate_can_run((request, gpu) in requests()) {
        candidates::for_each(&request, &gpu, &Spec::default(), |plan| {
            assert_fits_the_card(&plan, &request, &gpu);
            if plan.kernel().family == Family::Portable {
                assert_follows_the_portable_kernels_rules(&plan, &request);
            } else {
                assert_follows_the_kernels_rules(&plan, &request);
            }
        });
    }

    #[test]
    fn there_is_a_plan_on_the_cards_path_and_its_text_forces_it((request, gpu) in requests()) {
        let plan = Plan::choose(&request, &gpu, None).unwrap();
        prop_assert_eq!(plan.kernel().family != Family::Portable, gpu.is_hopper() && !request.shape.format.is_gguf());
        prop_assert!(plan.microseconds.is_normal() && plan.microseconds > 0.0);
        prop_assert_eq!(Plan::choose(&request, &gpu, Some(&plan.to_string())).unwrap(), plan);
    }

    #[test]
    fn a_divisor_divides(value in extent(31), dividend in extent(31)) {
        let (divisor, dividend) = (Divisor::new(value), dividend - 1);
        let high = ((u64::from(dividend) * u64::from(divisor.multiplier)) >> 32) as u32;
        prop_assert_eq!((high + dividend) >> divisor.shift, dividend / value);
    }
}
