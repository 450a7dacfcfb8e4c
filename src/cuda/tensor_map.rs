//! Describes a stack of matrices to TMA.

use cudarc::driver::sys::CUtensorMapDataType::*;
use cudarc::driver::sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
use cudarc::driver::sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE;
use cudarc::driver::sys::CUtensorMapL2promotion::*;
use cudarc::driver::sys::CUtensorMapSwizzle::*;

use super::driver::{Driver, TensorMap, call};
use crate::arch::MapSpec;
use crate::types::Result;

const LARGEST_STRIDE: u64 = (1 << 40) - 16;

pub(super) fn encode(driver: &Driver, spec: &MapSpec) -> Result<TensorMap> {
    let &MapSpec { view, size: [box_rows, box_columns], is_swizzled, fetches_ahead } = spec;
    let ([batches, rows, columns], [batch_stride, row_stride, _]) =
        (view.extents.map(|x| x as u64), view.strides.map(|x| x as u64));
    let element = view.dtype.bytes() as u64;
    // The stride of an axis of one element is never used, but must still be valid.
    let row_stride = if row_stride == 0 { (columns * element).next_multiple_of(16) } else { row_stride };
    let whole_matrix = row_stride.saturating_mul(rows).min(LARGEST_STRIDE);
    let (batches, batch_stride) = if batch_stride == 0 { (1, whole_matrix) } else { (batches, batch_stride) };
    let swizzle = match u64::from(box_columns) * element {
        _ if !is_swizzled => CU_TENSOR_MAP_SWIZZLE_NONE,
        32 => CU_TENSOR_MAP_SWIZZLE_32B,
        64 => CU_TENSOR_MAP_SWIZZLE_64B,
        _ => CU_TENSOR_MAP_SWIZZLE_128B,
    };
    let dtype = match element {
        1 => CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2 => CU_TENSOR_MAP_DATA_TYPE_UINT16,
        _ => CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
    };
    let mut map = TensorMap::default();
    // SAFETY: the arrays have the lengths that rank 3 calls for, and the driver does not read the tensor.
    unsafe {
        call!(
            driver,
            cuTensorMapEncodeTiled(
                &mut map,
                dtype,
                3,
                view.address as *mut _,
                [columns, rows, batches].as_ptr(),
                [row_stride, batch_stride].as_ptr(),
                [box_columns, box_rows, 1].as_ptr(),
                [1; 3].as_ptr(),
                CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                if fetches_ahead { CU_TENSOR_MAP_L2_PROMOTION_L2_256B } else { CU_TENSOR_MAP_L2_PROMOTION_L2_128B },
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )?;
    }
    Ok(map)
}
