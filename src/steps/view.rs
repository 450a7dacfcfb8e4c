//! A tensor whose type, extents and strides have been checked.

use crate::spec::formats::Block;
use crate::spec::params::view as params;
use crate::types::{DType, Result, Tensor, invalid, unsupported};

/// Keeps every index, with a few tiles of overhang, inside the kernels' 32-bit coordinates.
pub(super) const MAX_EXTENT: i64 = 1 << 30;
/// More than any address space holds, and small enough that sums of offsets cannot overflow.
const MAX_SPAN: i64 = 1 << 56;

pub(crate) const FLOAT_TYPES: &[DType] = &[DType::BF16, DType::F16, DType::F32];
/// Of ids, offsets, counts and the like.
pub(crate) const INDEX_TYPES: &[DType] = &[DType::I32, DType::I64];
const TMA_ALIGNMENT: i64 = 16;
const TMA_STRIDE_LIMIT: i64 = 1 << 40;

/// Why TMA cannot address a view.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Misfit {
    NotContiguous,
    Base,
    Stride,
}

/// A tensor as a stack of matrices: batch, row, column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct View {
    pub name: &'static str,
    pub address: usize,
    pub dtype: DType,
    pub extents: [i64; 3],
    /// In bytes. An axis of one element has stride 0, so that it broadcasts.
    pub strides: [i64; 3],
}

impl View {
    pub fn matrices(name: &'static str, tensor: &Tensor, types: &[DType]) -> Result<Self> {
        match (tensor.shape(), tensor.strides()) {
            (&[rows, columns], &[r, c]) => Self::new(name, tensor, types, [1, rows, columns], [0, r, c]),
            (&[batches, rows, columns], &[b, r, c]) => {
                Self::new(name, tensor, types, [batches, rows, columns], [b, r, c])
            }
            (shape, _) => {
                Err(invalid!("{name} has shape {shape:?}, but must have 2 axes, or 3 with a batch axis first"))
            }
        }
    }

    /// Matrices in which E2M1 and GGUF's blocks are seen as bytes.
    pub fn codes(name: &'static str, tensor: &Tensor, types: &[DType]) -> Result<Self> {
        let Some(Block { values, bytes: size }) = tensor.dtype.row().block else {
            return Self::matrices(name, tensor, types);
        };
        let (mut bytes, values, size) = (*tensor, i64::from(values), i64::from(size));
        let (last, shape, strides, dtype) = (tensor.rank - 1, tensor.shape(), tensor.strides(), tensor.dtype);
        let starts_midway = (0..last).any(|axis| shape[axis] > 1 && strides[axis] % values != 0);
        if shape[last] % values != 0 || (shape[last] > 0 && strides[last] != 1) || starts_midway {
            return Err(invalid!(
                "{name} has shape {shape:?} and strides {strides:?}, but rows of {dtype} must be whole, contiguous {}",
                if size == 1 { "bytes".to_owned() } else { format!("blocks of {values}") }
            ));
        }
        for count in bytes.strides[..last].iter_mut().chain([&mut bytes.shape[last]]) {
            *count = (*count / values).saturating_mul(size);
        }
        Self::matrices(name, &bytes, types)
    }

    /// A tensor with one more axis, as the first byte of each of its innermost rows.
    pub fn heads(name: &'static str, tensor: &Tensor, types: &[DType]) -> Result<Self> {
        let (mut starts, in_byte) =
            (Tensor { rank: tensor.rank - 1, ..*tensor }, 1 + i64::from(tensor.dtype == DType::E2M1));
        if starts.strides().iter().zip(starts.shape()).any(|(stride, &extent)| extent > 1 && stride % in_byte != 0) {
            return Err(invalid!("{name} has strides {:?}, but rows of E2M1 must start on a byte", tensor.strides()));
        }
        starts.strides.iter_mut().for_each(|stride| *stride /= in_byte);
        Self::matrices(name, &starts, types)
    }

    /// A vector, or one for each batch, as matrices of one row.
    pub fn vectors(name: &'static str, tensor: &Tensor, types: &[DType]) -> Result<Self> {
        match (tensor.shape(), tensor.strides()) {
            (&[columns], &[c]) => Self::new(name, tensor, types, [1, 1, columns], [0, 0, c]),
            (&[batches, columns], &[b, c]) => Self::new(name, tensor, types, [batches, 1, columns], [b, 0, c]),
            (shape, _) => {
                Err(invalid!("{name} has shape {shape:?}, but must have 1 axis, or 2 with a batch axis first"))
            }
        }
    }

    fn new(name: &'static str, tensor: &Tensor, types: &[DType], extents: [i64; 3], steps: [i64; 3]) -> Result<Self> {
        let Tensor { address, dtype, .. } = *tensor;
        let shape = tensor.shape();
        if !types.contains(&dtype) {
            let types = types.iter().map(DType::to_string).collect::<Vec<_>>().join(", ");
            return Err(invalid!("{name} has type {dtype}, but must be one of [{types}]"));
        }
        if extents.iter().any(|&extent| extent < 0) {
            return Err(invalid!("{name} has shape {shape:?}, but extents cannot be negative"));
        }
        let mut view = Self { name, address, dtype, extents, strides: [0; 3] };
        if !view.is_empty() {
            let overflow = || {
                invalid!("{name} with shape {shape:?} and strides {:?} overflows the address space", tensor.strides())
            };
            let elements = extents.iter().try_fold(1i64, |count, &extent| count.checked_mul(extent));
            elements.filter(|&count| count <= MAX_SPAN).ok_or_else(overflow)?;
            for axis in (0..3).filter(|&axis| extents[axis] > 1) {
                let stride = steps[axis].checked_mul(dtype.bytes()).ok_or_else(overflow)?;
                let reach = stride.checked_mul(extents[axis] - 1).ok_or_else(overflow)?;
                if !(-MAX_SPAN..=MAX_SPAN).contains(&reach) {
                    return Err(overflow());
                }
                view.strides[axis] = stride;
            }
            if address != 0 && !view.is_addressable() {
                return Err(overflow());
            }
            if !address.is_multiple_of(dtype.row().alignment as usize) {
                return Err(invalid!(
                    "{name} is at {address:#x}, but {dtype} must be aligned to {} bytes",
                    dtype.row().alignment
                ));
            }
        }
        if extents.iter().any(|&extent| extent > MAX_EXTENT) {
            return Err(unsupported!("{name} has shape {shape:?}, but the largest extent supported is {MAX_EXTENT}"));
        }
        Ok(view)
    }

    pub fn bytes(name: &'static str, address: usize, length: i64) -> Self {
        Self { name, address, dtype: DType::UE8M0, extents: [1, 1, length], strides: [0, 0, 1] }
    }

    /// With rows and columns swapped.
    pub fn transposed(&self) -> Self {
        let swap = |[batch, row, column]: [i64; 3]| [batch, column, row];
        Self { extents: swap(self.extents), strides: swap(self.strides), ..*self }
    }

    /// So many columns, from the `first`.
    pub fn columns(&self, first: i64, count: i64) -> Self {
        let ([batches, rows, _], [batch_stride, row_stride, column_stride]) = (self.extents, self.strides);
        let strides = [batch_stride, row_stride, if count > 1 { column_stride } else { 0 }];
        Self { address: self.address_of(0, 0, first as usize), extents: [batches, rows, count], strides, ..*self }
    }

    /// Whether each matrix is row-major without gaps.
    pub fn is_packed(&self) -> bool {
        let has_no_gaps = self.extents[1] == 1 || self.strides[1] == self.extents[2] * self.dtype.bytes();
        self.is_empty() || (self.rows_are_contiguous() && has_no_gaps)
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        let identity = |view: &Self| (view.address, view.dtype, view.extents, view.strides);
        identity(self) == identity(other)
    }

    pub fn is_addressable(&self) -> bool {
        let span = self.span();
        span.start > 0 && span.end <= i128::from(u64::MAX)
    }

    pub fn is_empty(&self) -> bool {
        self.extents.contains(&0)
    }

    /// From the lowest byte to just past the highest.
    #[inline]
    pub fn span(&self) -> std::ops::Range<i128> {
        // No reach is past MAX_SPAN, and every call works out several spans, so these skip the checks for overflow.
        let (mut below, mut above) = (0i64, self.dtype.bytes());
        for (stride, extent) in self.strides.into_iter().zip(self.extents) {
            let reach = stride.wrapping_mul(extent.wrapping_sub(1));
            (below, above) = (below.wrapping_add(reach.min(0)), above.wrapping_add(reach.max(0)));
        }
        let address = self.address as i128;
        address + i128::from(below)..address + i128::from(above)
    }

    pub fn address_of(&self, batch: usize, row: usize, column: usize) -> usize {
        let offset = batch as i64 * self.strides[0] + row as i64 * self.strides[1] + column as i64 * self.strides[2];
        self.address.wrapping_add_signed(offset as isize)
    }

    pub fn rows_are_contiguous(&self) -> bool {
        self.extents[2] <= 1 || self.strides[2] == self.dtype.bytes()
    }

    /// Whether every row starts at a multiple of `bytes`, a power of two.
    pub fn rows_are_aligned(&self, bytes: i64) -> bool {
        (self.address as i64 | self.strides[0] | self.strides[1]) & (bytes - 1) == 0
    }

    /// Whether any four columns from a multiple of four are one aligned access.
    pub fn has_aligned_quads(&self) -> bool {
        self.extents[2] % 4 == 0 && self.rows_are_contiguous() && self.rows_are_aligned(4 * self.dtype.bytes())
    }

    pub fn tma_misfit(&self) -> Option<Misfit> {
        let [batch_stride, row_stride, _] = self.strides;
        let steps_forward = (0..TMA_STRIDE_LIMIT).contains(&batch_stride)
            && (self.extents[1] <= 1 || (1..TMA_STRIDE_LIMIT).contains(&row_stride));
        if !self.rows_are_contiguous() {
            Some(Misfit::NotContiguous)
        } else if self.address as i64 % TMA_ALIGNMENT != 0 {
            Some(Misfit::Base)
        } else {
            (!steps_forward || !self.rows_are_aligned(TMA_ALIGNMENT)).then_some(Misfit::Stride)
        }
    }

    /// The extents, none of which passes 2^30.
    pub fn sizes(&self) -> [u32; 3] {
        self.extents.map(|extent| extent as u32)
    }

    /// Checks that the view has `batches` matrices, or one that they all share.
    pub fn check_batches(&self, batches: i64) -> Result<()> {
        match self.extents[0] {
            own if own == batches || own == 1 => Ok(()),
            own => Err(invalid!("{} has a batch axis of {own}, but d has {batches}; it must match or be 1", self.name)),
        }
    }
}

/// A view that may be absent, as a kernel takes it.
pub(crate) fn param(view: impl Into<Option<View>>) -> params::View {
    view.into().map_or_else(
        Default::default,
        |View { address, dtype, strides: [batch_stride, row_stride, column_stride], .. }| {
            let (stride_of_32_rows, dtype) = (32 * row_stride, dtype.row().in_kernels);
            params::View {
                base: address,
                batch_stride,
                row_stride,
                column_stride,
                stride_of_32_rows,
                dtype,
                row_shift: 0,
            }
        },
    )
}
