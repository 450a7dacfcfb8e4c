//! Joins a plan with a problem's pointers, and launches it.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys::CUlaunchAttributeID::*;
use cudarc::driver::sys::{CUlaunchAttribute, CUlaunchAttributeID, CUlaunchAttributeValue, CUlaunchConfig, CUstream};

use super::driver::call;
use super::tensor_map::TensorMap;
use super::{Device, Stream};
use crate::catalog::kernel::Family;
use crate::catalog::params::{self, ElementType, Epilogue, Params};
use crate::plan::{Plan, Request};
use crate::problem::{BLOCK_K, GemmProblem, ScaledView, View};
use crate::types::{DType, Result};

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

fn params_of(problem: &GemmProblem, plan: &Plan, request: &Request) -> Params {
    let scales =
        |operand: &ScaledView| params::View { row_shift: operand.block_rows.ilog2(), ..view_of(&operand.scales) };
    let mut staging = plan.staging(request);
    [staging.a.batched, staging.b.batched] =
        [&problem.a, &problem.b].map(|operand| (operand.data.strides[0] != 0).into());
    let View { address, strides: [batch_stride, row_stride, k_stride], .. } = problem.a.scales;
    staging.token_scale_quads = (row_stride == 4 && (address as i64 | batch_stride | k_stride) % 16 == 0).into();
    Params {
        tiling: plan.tiling(&problem.shape),
        staging,
        a: view_of(&problem.a.data),
        b: view_of(&problem.b.data),
        a_scales: scales(&problem.a),
        b_scales: scales(&problem.b),
        epilogue: Epilogue {
            plain: problem.shape.plain_output.into(),
            tma_store: plan.stores_by_tma(&problem.shape).into(),
            d: view_of(&problem.d),
            c: problem.c.as_ref().map(view_of).unwrap_or_default(),
            bias: problem.bias.as_ref().map(view_of).unwrap_or_default(),
            vector: problem.has_vector_epilogue().into(),
        },
    }
}

fn view_of(view: &View) -> params::View {
    let dtype = match view.dtype {
        DType::F32 => ElementType::Fp32,
        DType::BF16 => ElementType::Bf16,
        DType::F16 => ElementType::Fp16,
        DType::E4M3 => ElementType::E4m3,
        DType::UE8M0 => ElementType::Ue8m0,
        DType::UE8M0X4 => ElementType::Ue8m0x4,
    };
    let [batch_stride, row_stride, column_stride] = view.strides;
    params::View {
        base: view.address as u64,
        batch_stride,
        row_stride,
        column_stride,
        stride_of_32_rows: 32 * row_stride,
        dtype: dtype as u32,
        row_shift: 0,
    }
}
