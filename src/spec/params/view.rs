//! What the parameters of all kernels are made of.

use zerocopy::{Immutable, IntoBytes};

use super::{Address, Int};

/// Of the kernels that use no wgmma and are no product.
pub const AUXILIARY_THREADS: Int = 256;

#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes)]
pub enum ElementType {
    #[default]
    Fp32,
    Bf16,
    Fp16,
    Ue8m0,
    Ue8m0x4,
    E4m3,
    E2m1,
    Int32,
    Int64,
    RepackedE2m1,
}

/// A stack of matrices, absent if its base is null. Strides are in bytes, and 0 broadcasts.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct View {
    pub base: Address,
    pub batch_stride: i64,
    pub row_stride: i64,
    pub column_stride: i64,
    /// Given, so that no loop multiplies.
    pub stride_of_32_rows: i64,
    pub dtype: ElementType,
    /// Of scales: log2 of the data rows that share a row here.
    pub row_shift: Int,
}

/// Division by multiplication, for dividends below 2^31. A real division costs a short kernel a tenth of a microsecond.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Divisor {
    pub value: u32,
    pub multiplier: u32,
    pub shift: u32,
}

impl Divisor {
    /// `value` is from 1 to 2^31.
    pub fn new(value: u32) -> Self {
        let shift = value.next_power_of_two().ilog2();
        let multiplier = (((1u64 << shift) - u64::from(value)) << 32) / u64::from(value) + 1;
        Self { value, multiplier: multiplier as u32, shift }
    }
}
