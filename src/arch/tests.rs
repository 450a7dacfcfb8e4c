//! Every candidate, not just the chosen one, fits its card and the kernels' rules.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::plan::{BLOCK_OVERHEAD, Cluster, Plan};
use super::planner::{Choice, Planner, for_each_candidate, tuned_kernels};
use super::request::Request;
use super::{portable, sm90, sm120};
use crate::spec::formats::{Format, Kind};
use crate::spec::params::groups::GroupKind;
use crate::spec::params::view::Divisor;
use crate::steps::epilogue::Output;
use crate::steps::shape::{Fusion, Grouping, Shape};
use crate::types::{DType, Gpu, Options, Path};

fn cards() -> impl Strategy<Value = Gpu> {
    let h100 = Gpu::model("h100").unwrap();
    let slice = Gpu { sms: 48, clusters: [0, 48, 24, 16, 12, 8, 8, 4, 0], ..h100.clone() };
    let hoppers = prop::sample::select(vec![h100, Gpu::model("h200").unwrap(), Gpu::model("h20").unwrap(), slice]);
    let models = prop::sample::select(Gpu::model_names().collect::<Vec<_>>());
    let paths = prop::sample::select(vec![Path::Portable, Path::Portable16]);
    let block_scaled = prop::sample::select(vec!["rtx5090", "spark", "h100"]);
    prop_oneof![
        2 => hoppers,
        1 => block_scaled.prop_map(|name| Gpu::model(name).unwrap().on_path(Some(Path::Sm120)).unwrap()),
        2 => (models, paths).prop_map(|(name, path)| Gpu::model(name).unwrap().on_path(Some(path)).unwrap())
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
        format in prop::sample::select(Format::ALL),
        transposed in any::<[bool; 2]>(),
        dtype in prop::sample::select(vec![DType::BF16, DType::F32]),
    ) -> (Request, Gpu) {
        let grouping = groups.map(|(groups, rows)| Grouping { groups, expected_rows: rows.min(m), kind: [GroupKind::RowIds, GroupKind::Offsets, GroupKind::Counts][k as usize % 3] });
        let aligned = Output { dtype, ..Shape::dense(format, [1; 4]).output };
        let output = Output { suits_tma, signals: signals && grouping.is_some() && matches!(format.kind(), Kind::ScaledE4m3 | Kind::SixteenBit), ..aligned };
        let transposed = transposed.map(|wanted| wanted && format == Format::SixteenBit);
        let shape = Shape { output, transposed, grouping, ..Shape::dense(format, [batches, m, n, k]) };
        let fused = if grouping.is_some() { Fusion::Gating { apart: n % 2 == 0, quantizes: false, suits_wide: k % 2 == 0 } } else { Fusion::Quantizer { from: DType::F32 } };
        let fused = Shape { m: if grouping.is_some() { m } else { m.min(16) }, fusion: fused, output: aligned, ..shape };
        let options = Options { sm_budget, batch_invariant, dependent_launch, constant_weights, ..Options::default() };
        let [plain, fused] = [shape, fused].map(|shape| Request::new(shape, &options, &gpu));
        let mut has_kernel = false;
        for_each_candidate(&fused, &gpu, None, &mut |_| has_kernel = true);
        (if fuses && has_kernel && !transposed[0] { fused } else { plain }, gpu)
    }
}

fn assert_fits_the_card(Choice { kernel, plan, .. }: &Choice, request: &Request, gpu: &Gpu) {
    let (kernel, size) = (kernel.tile(), plan.cluster.size());
    assert!(plan.blocks > 0 && plan.blocks.is_multiple_of(size));
    assert!(plan.blocks / size <= gpu.clusters[size as usize] * plan.per_sm);
    assert!(request.sms == gpu.sms || plan.blocks <= request.sms);
    assert!(plan.per_sm <= kernel.resident);
    assert!(plan.per_sm * (plan.shared.bytes + BLOCK_OVERHEAD) <= gpu.shared_bytes + BLOCK_OVERHEAD);
}

fn assert_follows_the_portable_kernels_rules(kernel: &portable::kernels::Kernel, plan: &Plan, request: &Request) {
    let shared = plan.shared;
    assert!((2..=kernel.most_stages()).contains(&plan.stages) && plan.cluster == Cluster::Alone);
    assert!(shared.stage_bytes.is_multiple_of(128));
    assert!(shared.stage_bytes >= kernel.stage_bytes(request.shape.m.min(kernel.rows)));
    assert!((plan.stages - 1) * shared.stage_bytes + kernel.stage_bytes(kernel.rows) <= shared.bytes);
    assert!(kernel.k_warps() == 1 || !request.batch_invariant);
}

fn assert_has_two_rings(kernel: &sm90::weight_only::kernels::Kernel, Plan { shared, stages, cluster, .. }: &Plan) {
    let rings_end = shared.ring_offset + shared.stage_bytes + stages * kernel.panel_bytes();
    let depths = 2..=sm90::weight_only::kernels::MOST_STAGES;
    assert!(depths.contains(stages) && depths.contains(&(shared.stage_bytes / kernel.token_stage_bytes())));
    assert!(rings_end.max(shared.scratch_offset + kernel.scratch_bytes(cluster.splits())) <= shared.bytes);
    assert!(shared.scratch_offset >= rings_end || (cluster.splits() > 1 && !kernel.has_gate()));
}

fn assert_has_one_ring(kernel: &sm120::kernels::Kernel, Plan { shared, stages, cluster, .. }: &Plan) {
    let ring_end = shared.ring_offset + stages * kernel.stage_bytes();
    assert!(*stages >= 2 && shared.ring_offset.is_multiple_of(1024));
    assert!(ring_end.max(shared.scratch_offset + kernel.scratch_bytes(cluster.splits())) <= shared.bytes);
    assert!(shared.scratch_offset >= ring_end || cluster.splits() > 1);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 6000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn every_candidate_can_run((request, gpu) in requests()) {
        for_each_candidate(&request, &gpu, None, &mut |choice| {
            assert_fits_the_card(&choice, &request, &gpu);
            match sm90::kernels::KERNELS.iter().find(|kernel| std::ptr::addr_eq(*kernel, choice.kernel)) {
                Some(kernel) => sm90::rules::assert_followed(kernel, &choice.plan, &request),
                None if choice.kernel.tuned_for() == Some(Path::Sm120) => assert_has_one_ring(&sm120::kernels::Kernel(choice.kernel.tile()), &choice.plan),
                None if choice.kernel.tuned_for().is_some() => assert_has_two_rings(&sm90::weight_only::kernels::Kernel(choice.kernel.tile()), &choice.plan),
                None => assert_follows_the_portable_kernels_rules(&portable::kernels::Kernel(choice.kernel.tile()), &choice.plan, &request),
            }
        });
    }

    #[test]
    fn there_is_a_plan_on_the_cards_path_and_its_text_forces_it((request, gpu) in requests()) {
        let is_tuned = tuned_kernels(request.shape.format, &gpu).any(|kernel| kernel.obstacle(&request.shape).is_none());
        let planner = Planner::new(gpu);
        let choice = planner.choose(&request, None).unwrap();
        prop_assert_eq!(choice.kernel.tuned_for().is_some(), is_tuned);
        prop_assert!(choice.microseconds.is_normal() && choice.microseconds > 0.0);
        let forced = planner.choose(&request, Some(&choice.to_string())).unwrap();
        prop_assert_eq!((forced.to_string(), forced.plan), (choice.to_string(), choice.plan));
    }

    #[test]
    fn a_divisor_divides(value in extent(31), dividend in extent(31)) {
        let (divisor, dividend) = (Divisor::new(value), dividend - 1);
        let high = ((u64::from(dividend) * u64::from(divisor.multiplier)) >> 32) as u32;
        prop_assert_eq!((high + dividend) >> divisor.shift, dividend / value);
    }
}
