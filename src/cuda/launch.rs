//! Joins a plan with a problem's pointers, and launches it.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys::CUlaunchAttributeID::*;
use cudarc::driver::sys::{
    CUfunction, CUlaunchAttribute, CUlaunchAttributeID, CUlaunchAttributeValue, CUlaunchConfig, CUstream,
};

use super::arguments::{params_of, view_of};
use super::driver::call;
use super::tensor_map::TensorMap;
use super::{Device, Stream};
use crate::catalog::cast::CAST_THREADS;
use crate::catalog::kernel::{Family, KERNELS};
use crate::catalog::params::Cast;
use crate::plan::{CastPlan, Plan, Request};
use crate::problem::{BLOCK_K, CastProblem, GemmProblem, View};
use crate::types::Result;

pub(super) struct Grid {
    pub blocks: u32,
    pub threads: u32,
    pub cluster: u32,
    pub shared_bytes: u32,
    pub dependent: bool,
}

impl Grid {
    pub fn with_config<T>(&self, stream: CUstream, use_config: impl FnOnce(&CUlaunchConfig) -> T) -> T {
        let attribute = |id: CUlaunchAttributeID| CUlaunchAttribute {
            id,
            pad: [0; 4],
            value: CUlaunchAttributeValue { pad: [0; 64] },
        };
        let mut attributes =
            [CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION]
                .map(attribute);
        attributes[0].value.programmaticStreamSerializationAllowed = self.dependent.into();
        attributes[1].value.clusterDim.x = self.cluster;
        attributes[1].value.clusterDim.y = 1;
        attributes[1].value.clusterDim.z = 1;
        use_config(&CUlaunchConfig {
            gridDimX: self.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            hStream: stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: if self.cluster > 1 { 2 } else { 1 },
        })
    }
}

impl Device {
    /// # Safety
    /// The problem's memory must stay valid until the stream has run the kernel.
    pub unsafe fn launch<'a>(
        &self,
        problem: &GemmProblem,
        plan: &Plan,
        request: &Request,
        to_locate: impl Iterator<Item = &'a View>,
        stream: Stream,
    ) -> Result<()> {
        let _current = self.make_current()?;
        self.check_own_memory(to_locate, stream)?;
        let function = self.function(plan.kernel_index)?;
        let (params, maps) = (params_of(problem, plan, request), self.maps_of(problem, plan)?);
        // The general kernel takes only the first.
        let arguments = [ptr::from_ref(&params).cast::<c_void>(), maps.as_ptr().cast()];
        let grid = Grid {
            blocks: plan.blocks,
            threads: plan.kernel().threads(),
            cluster: plan.cluster.size(),
            shared_bytes: plan.shared.bytes,
            dependent: request.dependent_launch,
        };
        // SAFETY: the caller's duty.
        unsafe { self.start(function, &grid, &arguments, stream) }
    }

    /// # Safety
    /// As for `launch`.
    pub unsafe fn launch_cast<'a>(
        &self,
        problem: &CastProblem,
        plan: &CastPlan,
        dependent: bool,
        to_locate: impl Iterator<Item = &'a View>,
        stream: Stream,
    ) -> Result<()> {
        let _current = self.make_current()?;
        self.check_own_memory(to_locate, stream)?;
        let function = self.function(KERNELS.len() + plan.kernel as usize)?;
        let data = problem.data.as_ref().map(view_of).unwrap_or_default();
        let cast = Cast { values: view_of(&problem.values), data, scales: view_of(&problem.scales), ..plan.params };
        let grid = Grid { blocks: plan.blocks, threads: CAST_THREADS, cluster: 1, shared_bytes: 0, dependent };
        // SAFETY: the caller's duty.
        unsafe { self.start(function, &grid, &[ptr::from_ref(&cast).cast()], stream) }
    }

    unsafe fn start(
        &self,
        function: CUfunction,
        grid: &Grid,
        arguments: &[*const c_void],
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: the build checked the arguments' layout against the kernel's, and the driver copies them.
        grid.with_config(stream.0.cast(), |config| unsafe {
            call!(self.driver, cuLaunchKernelEx(config, function, arguments.as_ptr(), ptr::null_mut()))
        })
    }

    /// The full and the short box of A, those of B, and D's.
    fn maps_of(&self, problem: &GemmProblem, plan: &Plan) -> Result<[TensorMap; 5]> {
        let (kernel, mut maps) = (plan.kernel(), [TensorMap::default(); 5]);
        if kernel.family == Family::General {
            return Ok(maps);
        }
        let operands = [&problem.a.data, &problem.b.data].into_iter().zip(plan.box_rows(&problem.shape));
        for ((view, (full, short)), pair) in operands.zip(maps.chunks_exact_mut(2)) {
            // The kernel prefetches the full box's map even where it has no use for it.
            pair[0] =
                TensorMap::new(self.driver, view, if view.extents[1] < full.into() { short } else { full }, BLOCK_K)?;
            if short > 0 {
                pair[1] = if view.extents[1] < full.into() {
                    pair[0]
                } else {
                    TensorMap::new(self.driver, view, short, BLOCK_K)?
                };
            }
        }
        if plan.stores_by_tma(&problem.shape) {
            maps[4] = TensorMap::new(self.driver, &problem.d, 16, kernel.store_box_columns())?;
        }
        Ok(maps)
    }
}
