//! Joins the plans of the other operations with their pointers, and launches them.

use super::arguments::{k_groups_of, optional_view, view_of};
use super::launch::Launch;
use super::tensor_map::TensorMap;
use super::{Device, Stream};
use crate::catalog::auxiliary::Auxiliary;
use crate::catalog::params::{Cast, GroupCast, Indexer, IndexerCuts, IndexerKeys, Prenorm};
use crate::plan::{CastPlan, IndexerPlan, PrenormPlan};
use crate::problem::{
    CastProblem, GroupScales, IndexerProblem, PrenormProblem, RepackProblem, ScaleLayout, ScheduleProblem,
};
use crate::types::Result;

pub(super) fn cast_of(problem: &CastProblem, plan: &CastPlan) -> Cast {
    let (values, data, scales) =
        (view_of(&problem.values), optional_view(&problem.data), optional_view(&problem.scales));
    Cast { values, data, scales, ..plan.params }
}

/// For each of these, our context must be current, and the problem's memory must stay valid until the stream has run
/// the kernel.
impl Device {
    pub fn prepare_cast(&self, problem: &CastProblem, plan: &CastPlan, dependent: bool) -> Result<Launch<Cast>> {
        self.prepare_auxiliary(plan.kernel, plan.blocks, dependent, cast_of(problem, plan))
    }

    pub fn prepare_group_cast(
        &self,
        problem: &CastProblem,
        plan: &CastPlan,
        dependent: bool,
    ) -> Result<Launch<GroupCast>> {
        let scales = problem
            .scales
            .map(|scales| GroupScales { layout: ScaleLayout::ByGroups, columns: scales.extents[2] as u32 });
        let [_, row_stride, column_stride] = problem.values.strides.map(i64::abs);
        let params = GroupCast {
            cast: cast_of(problem, plan),
            along_k: k_groups_of(problem.groups.as_ref(), problem.extents[2].into(), scales),
            rows_are_near: (row_stride < column_stride).into(),
        };
        self.prepare_auxiliary(plan.kernel, plan.blocks, dependent, params)
    }

    pub fn prepare_repack_fp4(
        &self,
        problem: &RepackProblem,
        plan: &CastPlan,
        dependent: bool,
    ) -> Result<Launch<Cast>> {
        let params = Cast { values: view_of(&problem.input), data: view_of(&problem.output), ..plan.params };
        self.prepare_auxiliary(plan.kernel, plan.blocks, dependent, params)
    }

    pub unsafe fn prenorm(
        &self,
        problem: &PrenormProblem,
        plan: &PrenormPlan,
        dependent: bool,
        stream: Stream,
    ) -> Result<()> {
        let [a, b, d, squares] = [&problem.a, &problem.b, &problem.d, &problem.squares].map(view_of);
        let mut launch =
            self.prepare_auxiliary(plan.kernel, plan.blocks, dependent, Prenorm { a, b, d, squares, ..plan.params })?;
        launch.grid.cluster = plan.params.cluster;
        // SAFETY: the caller's duty.
        unsafe { self.start(&launch, stream) }
    }

    pub unsafe fn indexer_logits(
        &self,
        problem: &IndexerProblem,
        plan: &IndexerPlan,
        dependent: bool,
        stream: Stream,
    ) -> Result<()> {
        let [queries, weights, ends, logits] =
            [&problem.queries, &problem.weights, &problem.ends, &problem.logits].map(view_of);
        let [starts, pages, schedule] = [&problem.starts, &problem.pages, &problem.schedule].map(optional_view);
        let params = Indexer { queries, weights, starts, ends, logits, pages, schedule, ..plan.params };
        let launch = self.prepare_auxiliary(plan.kernel, plan.blocks, dependent, params)?;
        if plan.kernel == Auxiliary::PortableLogits {
            let (data, scales) = (view_of(&problem.keys), view_of(&problem.key_scales));
            let keys = IndexerKeys { data, scales, pages: problem.keys.extents[0] as u32 };
            // SAFETY: the caller's duty.
            return unsafe { self.start(&launch.with_maps(keys), stream) };
        }
        let (mut maps, box_keys) = ([TensorMap::default(); 2], params.box_keys);
        if params.keys > 0 {
            maps[0] = TensorMap::new(self.driver, &problem.keys, [box_keys, params.head_bytes], true)?;
            maps[1] = TensorMap::new(self.driver, &problem.key_scales, [1, box_keys], false)?;
        }
        // SAFETY: the caller's duty.
        unsafe { self.start(&launch.with_maps(maps), stream) }
    }

    pub unsafe fn indexer_schedule(&self, problem: &ScheduleProblem, dependent: bool, stream: Stream) -> Result<()> {
        let [requests, rows, _] = problem.lengths.extents.map(|extent| extent as u32);
        let (lengths, schedule) = (view_of(&problem.lengths), view_of(&problem.schedule));
        let params = IndexerCuts { lengths, schedule, requests, rows, parts: problem.schedule.extents[1] as u32 - 1 };
        // SAFETY: the caller's duty.
        unsafe { self.start(&self.prepare_auxiliary(Auxiliary::CutRequests, 1, dependent, params)?, stream) }
    }
}
