//! Lays out the workspace, through which the steps of an operation pass their results.

use super::view::View;
use crate::types::{DType, MAX_RANK, Result, Tensor};

/// Of each part, if the start is.
const ALIGNMENT: i64 = 256;

#[derive(Clone, Copy)]
pub(crate) struct Scratch {
    start: usize,
    pub bytes: i64,
}

impl Scratch {
    /// A start that is not aligned is refused before anything runs.
    pub fn new(start: usize) -> Self {
        Self { start: start & !15, bytes: 0 }
    }

    /// The address of the next so many bytes.
    pub fn claim(&mut self, bytes: i64) -> usize {
        let address = self.start.wrapping_add(self.bytes as usize);
        self.bytes = round_up(self.bytes.saturating_add(bytes), ALIGNMENT);
        address
    }

    /// The same for the last part, at a multiple of `alignment` wherever the workspace starts.
    pub fn claim_aligned(&mut self, bytes: i64, alignment: usize) -> usize {
        let address = self.start.wrapping_add(self.bytes as usize + alignment - 1) & !(alignment - 1);
        self.bytes += bytes + alignment as i64;
        address
    }

    pub fn matrix(&mut self, dtype: DType, rows: i64, columns: i64) -> Result<View> {
        View::matrices("workspace", &self.tensor(dtype, &[rows, columns]), &[dtype])
    }

    /// Row-major, with rows that TMA can address. Sizes that overflow are left for the tensor's view to refuse.
    pub fn tensor(&mut self, dtype: DType, extents: &[i64]) -> Tensor {
        let (mut shape, mut strides, mut elements) = ([0; MAX_RANK], [0; MAX_RANK], 1i64);
        for (axis, &extent) in extents.iter().enumerate().rev() {
            (shape[axis], strides[axis]) = (extent, elements);
            elements = round_up(elements.saturating_mul(extent), 16 / dtype.bytes());
        }
        Tensor {
            address: self.claim(elements.saturating_mul(dtype.bytes())),
            dtype,
            rank: extents.len(),
            shape,
            strides,
        }
    }
}

pub(crate) fn round_up(value: i64, step: i64) -> i64 {
    value.saturating_add(step - 1) / step * step
}
